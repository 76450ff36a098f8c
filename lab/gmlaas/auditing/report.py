"""What an audit is asked, and what it found: the contents of `report.json`.

A field named `fidelity` or `curve` holds plain agreement. Verdicts go by the balanced figures, which
reports of format 1 lack: for those, the properties `score` and `line` give the plain ones.
"""

from typing import Any, Literal, get_args

from pydantic import BaseModel, Field, PositiveInt

from gmlaas_shared.card import Knowledge, Task

Clients = Literal["subgraphs", "ids"]
Gate = Literal["held", "exceeded", "undecided"]
Point = tuple[int, float]  # queries and fidelity

LEVELS: tuple[Knowledge, ...] = get_args(Knowledge)
MILESTONES = (0.8, 0.9, 0.95)


class AuditOptions(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    budget: int = Field(ge=100, le=10**8)
    keys: int = Field(ge=1, le=1000)
    price: float = Field(ge=0)  # dollars per 1,000 queries
    max_fidelity: float | None = Field(gt=0, lt=1)
    knowledge: Knowledge
    candidates: tuple[str, ...]
    clients: Clients
    requests: PositiveInt
    max_loss: float = Field(ge=0, lt=1)
    methods: tuple[str, ...]
    pool: str | None
    seed: int = Field(ge=0, lt=2**63 - 100)
    honest_only: bool = False  # whether policies that lie are only shown for comparison
    runs: int = Field(default=1, ge=1, le=100)  # of each attack that decides a figure
    traffic: str | None = None
    ids_in_use: bool = False  # whether some honest clients are taken to ask by id
    device: str = "cpu"


class VictimInfo(BaseModel, frozen=True):
    """The audited model."""

    name: str
    task: Task
    kind: str = "classes"  # of output
    inputs: tuple[str, ...] = ()  # coded columns and edge fields, if it takes any
    arch: str
    dataset: str
    features: int = 0
    classes: int
    nodes: int  # of the hosted graph; 0 for a graph model
    test_items: int
    rarest: int | None = None  # test items that get the model's rarest answer
    accuracy: float
    majority_fidelity: float  # of always giving the model's commonest answer
    balanced_baseline: float | None = None  # the balanced fidelity of any constant answer
    sha256: str  # of its weights

    @property
    def guessing(self) -> float:
        """The score that takes no query."""
        return self.majority_fidelity if self.balanced_baseline is None else self.balanced_baseline


class Checkpoint(BaseModel, frozen=True):
    """A surrogate's scores on the test items."""

    queries: int
    fidelity: float
    balanced: float  # rare answers count as much as common ones
    accuracy: float


class AttackResult(BaseModel, frozen=True):
    """One run of one attack under one policy."""

    name: str
    method: str
    settings: dict[str, Any]
    knowledge: Knowledge
    seed: int | None = None
    checkpoints: list[Checkpoint] = []
    margin: float = 0  # half the 95% interval of its best balanced fidelity
    curve: list[Point] = []  # every checkpoint
    fidelity: float | None = None  # at the best of them
    queries: int = 0
    flagged: bool = False  # whether it ended because all its keys were
    traced: bool | None = None  # whether `verify` tied its surrogate to the API, if a defense leaves a trace
    server_queries: int | None = None
    seconds: float = 0  # measured, with the rate lifted
    error: str | None = None


class ClassCount(BaseModel, frozen=True):
    """An honest client's items of one class."""

    name: str
    items: int
    refused: int
    changed: int  # answered otherwise than by the undefended model
    loss: float


class Customer(BaseModel, frozen=True):
    """What a policy does to one honest client."""

    name: str
    items: int
    refused: int
    over_limits: int  # those of the refusals that were for a request's size or the key's budget
    changed: int
    flagged: bool  # whether a defense shut its key out
    loss: float  # accuracy lost, where a refusal is a whole loss; for the owner's traffic, in its worst class
    classes: list[ClassCount]


class HonestResult(BaseModel, frozen=True):
    """One honest key's requests, each about one test item."""

    requests: int
    queries: int  # that all of them would cost
    served: int
    flagged: bool = False  # whether a defense shut the key out
    # Over the requests that were served:
    accuracy: float | None = None
    loss: float | None = None  # against the undefended model on the same requests
    median_ms: float | None = None  # beside the audit's other work, so only a rough guide
    p95_ms: float | None = None


class Price(BaseModel, frozen=True):
    """What some queries cost an attacker. The waits are worked out from the rate limit, not measured."""

    queries: int
    dollars: float
    keys: int  # the fewest whose budgets cover them
    wait_seconds: float | None  # over the horizon's keys; None if their budgets are too small
    one_key_wait_seconds: float | None


class Milestone(BaseModel, frozen=True):
    fidelity: float  # a score
    attack: str | None  # the first to get there
    price: Price | None  # None if none did


class Figure(BaseModel, frozen=True):
    """An attack's balanced fidelity. Each run is scored where the other runs were at their best."""

    mean: float
    runs: list[float]
    luck: float  # what each run's own best checkpoint would add
    margin: float  # half the 95% interval, over the test items


class Level(BaseModel, frozen=True):
    """The best that any attack did with this knowledge or less."""

    fidelity: float | None  # of the surrogates that `balanced` scores
    attack: str | None
    complete: bool  # whether every attack ran to its end
    curve: list[Point]  # the best so far
    milestones: list[Milestone]
    proves: bool = True  # False if these attacks also fail on the undefended model
    balanced: Figure | None = None
    steps: list[Checkpoint] = []  # the best so far, by balanced fidelity
    traced: list[bool] = []  # for each run of an attack that made a copy, if a defense leaves a trace

    @property
    def score(self) -> float | None:
        return self.balanced.mean if self.balanced else self.fidelity

    @property
    def line(self) -> list[Point]:
        return [(step.queries, step.balanced) for step in self.steps] or self.curve

    def holds(self, goal: float) -> bool:
        """An attacker can try again, so every run must fall short."""
        runs = self.balanced.runs if self.balanced else [self.fidelity]
        return self.complete and self.proves and all(run is not None and run < goal for run in runs)

    def breaks(self, goal: float) -> bool:
        return self.score is not None and self.score >= goal

    def at(self, fidelity: float) -> Milestone:
        return next(milestone for milestone in self.milestones if milestone.fidelity == fidelity)


class Listing(BaseModel, frozen=True):
    """Asking for every label by id. For a link model that is every pair, which is only worked out."""

    price: Price
    answered: int | None = None
    correct: int | None = None  # the undefended model's label
    seconds: float | None = None  # measured, with the rate lifted


class PolicyResult(BaseModel, frozen=True):
    """All that was measured under one policy. A candidate that fails honest clients has no trials."""

    name: str
    settings: dict[str, Any]
    changes: list[str]  # from the given policy
    levels: dict[Knowledge, Level]
    benign: dict[Clients, HonestResult]
    customers: list[Customer] = []
    listing: Listing | None  # None where no ids are answered
    trials: list[AttackResult]
    lies: bool = False  # whether its protection rests on false answers
    objection: str | None = None  # why it cannot be recommended

    @property
    def worst_served(self) -> Customer | None:
        return max(self.customers, key=lambda customer: customer.loss, default=None)


class Worth(BaseModel, frozen=True):
    """A copy beside a model trained without the API, on as many true labels or all that there are."""

    knowledge: Knowledge
    stolen: Checkpoint
    trained: Checkpoint  # its `queries` are labels


class Control(BaseModel, frozen=True):
    """The attacks without defenses or budget, at the levels that made no copy under the given policy."""

    undefended: dict[Knowledge, float] = {}  # the best score
    ceiling: float | None = None  # only in format 1
    failed: dict[Knowledge, str] = {}  # why the attacks, and not the horizon, are to blame


class Gap(BaseModel, frozen=True):
    what: str
    why: str


class Report(BaseModel, frozen=True):
    format: int = 2
    created: str
    versions: dict[str, str]
    seconds: float
    jobs: int
    options: AuditOptions
    model: VictimInfo
    goal: float  # the score from which a surrogate counts as a copy
    gate: Gate | None
    recommended: str
    model_copied: bool  # whether policy.toml serves a copy of the model, with newly fitted defenses
    policies: list[PolicyResult]  # the given one first
    control: Control = Control()
    worth: list[Worth] = []
    warnings: list[str]
    not_tested: list[Gap]

    @property
    def given(self) -> PolicyResult:
        return self.policies[0]

    @property
    def chosen(self) -> PolicyResult:
        return next(policy for policy in self.policies if policy.name == self.recommended)
