"""The experiment file."""

import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveInt,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from gmlaas.trials.evaluation import Split
from gmlaas.trials.hosting import TransportName
from gmlaas_server.offline.training import TRAINING_DEFAULTS
from gmlaas_shared.backbones import Spec
from gmlaas_shared.card import Task
from gmlaas_shared.datasets.foreign import overlap
from gmlaas_shared.errors import BadSetting, one_line

T = TypeVar("T")
Several = Annotated[
    list[T], BeforeValidator(lambda v: v if isinstance(v, list) else [v]), Field(min_length=1)
]


class Section(BaseModel, frozen=True, extra="forbid"):
    """A table of the TOML file."""


class Victim(Section, frozen=True):
    """The arguments of `gmlaas.train`, or the `folder` of a model that is already trained or imported."""

    task: Task = "node"
    arch: str = "gcn"
    hidden: PositiveInt = 64
    layers: PositiveInt = 2
    epochs: PositiveInt = 1000
    seed: NonNegativeInt = 0
    fold: NonNegativeInt | None = None
    folder: str | None = None
    checksum: str | None = None  # of that folder, so that a changed model is run again

    @model_validator(mode="before")
    @classmethod
    def _with_own_sizes(cls, given: Any) -> Any:
        if not isinstance(given, dict) or given.get("task") != "graph":
            return given
        arch = given.get("arch", TRAINING_DEFAULTS["graph"].arch)
        own = Spec(task="graph", arch=arch, features=1, classes=2)
        return own.model_dump(include={"arch", "hidden", "layers"}) | given

    def __str__(self) -> str:
        if self.folder:
            return Path(self.folder).name
        usual = Victim(task=self.task, arch=self.arch).model_dump() | {"task": "node"}
        others = {name: value for name, value in self if value != usual[name]}
        return " ".join([self.arch, *(f"{name}={value}" for name, value in others.items())])


class Entry(Section, frozen=True):
    method: str
    name: str | None = None
    budget: PositiveInt | None = None
    keys: int = Field(default=1, ge=1, le=1000)
    settings: dict[str, Any] = {}
    sweep: dict[str, Several[Any]] = {}


class Pools(Section, frozen=True):
    """Datasets from other distributions than a victim's."""

    attacker: str | None = None
    defender: str | None = None

    @model_validator(mode="after")
    def _apart(self) -> Self:
        if overlap(self.attacker, self.defender):
            raise ValueError("the attacker's pool must not be the defender's")
        return self


class Tuned(Section, frozen=True):
    """Take the swept settings of the best validation cell that matches on `by`."""

    results: Path  # another study's output folder, relative to this file
    by: list[Literal["dataset", "task", "victim", "attack"]]


class Grid(Section, frozen=True):
    """Every combination of its lists is a cell."""

    dataset: Several[str] = ["digits"]
    victim: Several[Victim] = [Victim()]
    policy: Several[dict[str, Any]] = [{}]  # server settings, and an optional name
    attack: Several[Entry]
    seed: Several[NonNegativeInt] = [0]
    budget: PositiveInt = 10_000
    transport: TransportName = "http"
    # These two apply to every attack that has the setting.
    settings: dict[str, Any] = {}
    sweep: dict[str, Several[Any]] = {}
    trials: PositiveInt | None = None  # try only this many of the sweep's combinations
    tuned: list[Tuned] = []
    same_arch: bool = False  # give surrogates the victim's architecture
    folds: bool = False  # a graph victim is trained on the fold that the seed numbers
    pools: dict[str, Pools] = {}  # by dataset


class Study(Section, frozen=True):
    title: str = "Experiment"
    split: Split = "test"
    curves: bool = True  # score every checkpoint, not only the last
    at: list[PositiveInt] = []  # report fidelity within these budgets too
    reach: list[Annotated[float, Field(gt=0, le=1)]] = []  # report the queries needed for these fidelities
    bound: bool = False  # plot extraction risk against discrepancy
    utility: bool = False  # measure each policy's cost to an honest client
    grid: Several[Grid]

    @model_validator(mode="before")
    @classmethod
    def _with_defaults(cls, file: dict[str, Any]) -> dict[str, Any]:
        """The table `defaults` gives every grid the keys that it leaves out."""
        file = dict(file)
        if (defaults := file.pop("defaults", None)) is None:
            return file
        grids = TypeAdapter(Several[dict[str, Any]]).validate_python(file.get("grid", {}))
        defaults = TypeAdapter(dict[str, Any]).validate_python(defaults)
        return file | {"grid": [defaults | grid for grid in grids]}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not self.curves and (self.at or self.reach or self.bound):
            raise ValueError("at, reach and bound read the checkpoints, so they need curves = true")
        return self


def read_study(file: Path) -> Study:
    try:
        return Study.model_validate(tomllib.loads(file.read_text("utf-8-sig")))
    except ValueError as error:
        raise BadSetting(
            f"{file}: {one_line(error) if isinstance(error, ValidationError) else error}"
        ) from None
