"""What an attack is."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from pydantic import BaseModel

from gmlaas_attacker.oracle import Oracle
from gmlaas_attacker.queries.pool import Pool
from gmlaas_shared.backbones import Network
from gmlaas_shared.card import Card, InputSchema, Knowledge, Task
from gmlaas_shared.errors import BadSetting, Unsupported

EVERY_KIND = ("classes", "labels", "values")
EVERY_INPUT = ("categories", "edge_attr", "edge_weight", "edge_type")


def inputs_needed(schema: InputSchema) -> tuple[str, ...]:
    """Those of `EVERY_INPUT` that a model with this card or spec takes."""
    return (*(["categories"] if any(schema.categories) else []), *schema.edge_inputs)


def is_plain_classifier(card: Card) -> bool:
    """Whether it gives one class, from nothing but ordinary numbers on nodes and bare edges."""
    return card.kind == "classes" and not inputs_needed(card)


@dataclass(frozen=True)
class Step:
    """The surrogate as it stands, and the attack's own measures of its progress."""

    model: Network
    notes: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Situation:
    """What an audit is about to attack, so that each method can say whether and how it should be tried."""

    task: Task
    features: int
    budget: int  # over all keys
    keys: int
    queries_per_key: int
    checks_range: bool  # a defense refuses features outside the card's range
    randomised: bool  # a defense's answers are random
    judges_keys: bool  # a defense treats a key by what it has sent
    has_foreign_data: bool
    kind: str = "classes"
    inputs: tuple[str, ...] = ()  # as `inputs_needed` gives them
    targets: bool = False  # the server takes them


@dataclass(frozen=True)
class Variant:
    """One way for an audit to run a method."""

    suffix: str = ""  # follows the method's name in the report, as in "boundary in range"
    settings: Mapping[str, Any] = field(default_factory=dict)
    max_queries: int | None = None  # if it needs fewer than the budget
    also_on_labels: bool = False  # whether to repeat it without probabilities that a defense may poison


class Attack(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """A method, with its settings as fields.

    Resuming replays `run`, so it must draw all its randomness from torch's global generator, which the
    runner seeds, and must not read the clock.
    """

    summary: ClassVar[str] = ""  # what it does, in words that follow its name
    knowledge: ClassVar[Knowledge] = "data-free"
    tasks: ClassVar[tuple[Task, ...]] = ("node",)
    kinds: ClassVar[tuple[str, ...]] = ("classes",)  # of output
    inputs: ClassVar[tuple[str, ...]] = ()  # those of `EVERY_INPUT` that it can send

    @classmethod
    def variants(cls, situation: Situation) -> Iterator[Variant]:
        """The ways in which every audit tries it. With none, an audit runs it only when asked to."""
        return iter(())

    @property
    def real_share(self) -> float:
        """The share of a graph victim's non-test data that the lab adds to this attack's pool."""
        return 0.0

    def suits(self, situation: Situation) -> bool:
        """Whether it supports that victim's task, kind of output and inputs."""
        fits = situation.task in self.tasks and situation.kind in self.kinds
        return fits and set(situation.inputs) <= set(self.inputs)

    def run(self, oracle: Oracle, budget: int, pool: Pool | None) -> Iterator[Step]:
        """Ask for at most `budget` rows, and yield the surrogate whenever it has learned from more."""
        raise NotImplementedError

    def check(self, name: str, card: Card, pool: Pool | None) -> None:
        if card.task not in self.tasks:
            raise Unsupported(
                f"{name} attacks {' and '.join(self.tasks)} models; {card.name} is a {card.task} model"
            )
        if card.kind not in self.kinds:
            raise Unsupported(f"{name} attacks models that give {' or '.join(self.kinds)}, not {card.kind}")
        for needed in inputs_needed(card):
            if needed not in self.inputs:
                what = "coded columns" if needed == "categories" else needed
                raise Unsupported(f"{name} cannot send {what}, which {card.name} takes")
        if pool is None and self.knowledge != "data-free":
            raise BadSetting(f"{name} needs {self.knowledge}: name it with --pool")
        if pool is not None and self.knowledge == "data-free":
            raise BadSetting(f"{name} is data-free and takes no --pool")
        if pool is not None and self.knowledge in ("statistics", "real data") and not pool.is_real(card):
            wanted = "data that {} was trained on" if card.task == "graph" else "graph that {} hosts"
            raise Unsupported(
                f"{name} needs {self.knowledge}, and {pool.name} is not the {wanted.format(card.name)}"
            )
