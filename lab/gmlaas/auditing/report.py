"""What an audit is asked, and what it found: the contents of `report.json`."""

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
    seed: int = Field(ge=0, lt=2**63)
    honest_only: bool = False  # whether policies that lie are only shown for comparison


class VictimInfo(BaseModel, frozen=True):
    """The audited model."""

    name: str
    task: Task
    arch: str
    dataset: str
    features: int = 0
    classes: int
    nodes: int  # of the hosted graph; 0 for a graph model
    test_items: int
    accuracy: float
    majority_fidelity: float  # of always giving the model's commonest answer
    sha256: str  # of its weights


class AttackResult(BaseModel, frozen=True):
    """One attack under one policy."""

    name: str
    method: str
    settings: dict[str, Any]
    knowledge: Knowledge
    curve: list[Point] = []  # every checkpoint
    fidelity: float | None = None  # at the best of them
    queries: int = 0
    flagged: bool = False  # whether it ended because all its keys were
    server_queries: int | None = None
    seconds: float = 0  # measured, with the rate lifted
    error: str | None = None

    @property
    def best_queries(self) -> int:
        """At the first checkpoint with its best fidelity."""
        return max(self.curve, key=lambda point: point[1])[0]


class HonestResult(BaseModel, frozen=True):
    """One honest key's requests, each about one test item."""

    requests: int
    queries: int  # that all of them would cost
    served: int
    flagged: bool = False  # whether a defense shut the key out
    # Over the requests that were served:
    accuracy: float | None = None
    loss: float | None = None  # against the undefended model on the same requests
    median_ms: float | None = None
    p95_ms: float | None = None


class Price(BaseModel, frozen=True):
    """What some queries cost an attacker. The waits are worked out from the rate limit, not measured."""

    queries: int
    dollars: float
    keys: int  # the fewest whose budgets cover them
    wait_seconds: float | None  # over the horizon's keys; None if their budgets are too small
    one_key_wait_seconds: float | None


class Milestone(BaseModel, frozen=True):
    fidelity: float
    attack: str | None  # the first to get there
    price: Price | None  # None if none did


class Level(BaseModel, frozen=True):
    """The best that any attack did with this knowledge or less, under this policy or a narrower one."""

    fidelity: float | None
    attack: str | None
    complete: bool  # whether every one of them ran to its end
    curve: list[Point]  # the best so far
    milestones: list[Milestone]
    proves: bool = True  # False if these attacks also fail on the undefended model

    def holds(self, goal: float) -> bool:
        return self.complete and self.proves and self.fidelity is not None and self.fidelity < goal

    def breaks(self, goal: float) -> bool:
        return self.fidelity is not None and self.fidelity >= goal

    def at(self, fidelity: float) -> Milestone:
        return next(milestone for milestone in self.milestones if milestone.fidelity == fidelity)


class Listing(BaseModel, frozen=True):
    """Asking for every label by id. For a link model that is every pair, which is only worked out."""

    price: Price
    answered: int | None = None
    correct: int | None = None  # the undefended model's label
    seconds: float | None = None  # measured, with the rate lifted


class PolicyResult(BaseModel, frozen=True):
    """All that was measured under one policy."""

    name: str
    settings: dict[str, Any]
    changes: list[str]  # from the given policy
    levels: dict[Knowledge, Level]
    benign: dict[Clients, HonestResult]
    listing: Listing | None  # None where no ids are answered
    trials: list[AttackResult]
    lies: bool = False  # whether its protection rests on false answers
    objection: str | None = None  # why it cannot be recommended


class Control(BaseModel, frozen=True):
    """The attacks without defenses or budget, at the levels that made no copy under the given policy."""

    undefended: dict[Knowledge, float] = {}  # the best fidelity
    ceiling: float | None = None  # with every answer outside the test set, if real data made no copy
    failed: dict[Knowledge, str] = {}  # why the attacks, and not the horizon, are to blame


class Gap(BaseModel, frozen=True):
    what: str
    why: str


class Report(BaseModel, frozen=True):
    format: int = 1
    created: str
    versions: dict[str, str]
    seconds: float
    jobs: int
    options: AuditOptions
    model: VictimInfo
    goal: float  # the fidelity from which a surrogate counts as a copy
    gate: Gate | None
    recommended: str
    model_copied: bool  # whether policy.toml serves a copy of the model, with newly fitted defenses
    policies: list[PolicyResult]  # the given one first
    control: Control = Control()
    warnings: list[str]
    not_tested: list[Gap]

    @property
    def given(self) -> PolicyResult:
        return self.policies[0]

    @property
    def chosen(self) -> PolicyResult:
        return next(policy for policy in self.policies if policy.name == self.recommended)
