"""Refusing the keys that send made-up inputs."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, ClassVar, Literal

from pydantic import Field, PositiveFloat

from gmlaas_server.defenses.base import Defense, State
from gmlaas_server.defenses.guard.detector import Detector
from gmlaas_server.defenses.guard.fitting import fit_detector
from gmlaas_server.defenses.guard.tuning import least_tolerance
from gmlaas_server.evidence import Evidence, Watch
from gmlaas_server.inference.predictor import Predictor
from gmlaas_shared.errors import BadSetting
from gmlaas_shared.graphs.tensors import Graph
from gmlaas_shared.query import Query


class Guard(Defense, frozen=True):
    """Bet against each new node or graph that a key sends, by how much likelier it is forged than real.

    It never alters an answer, and learns from no test item. See docs/methods/guard.md.
    """

    summary = "flags keys that send made-up inputs and refuses them with a 403, but never alters an answer"
    needs = "data"
    kinds: ClassVar[tuple[str, ...]] = ("classes", "labels", "values")
    randomised = False

    action: Literal["block", "throttle", "log"] = Field(default="block", description="For a flagged key.")
    false_alarm: float = Field(
        default=0.01, ge=1e-12, lt=1, description="The share of honest keys ever flagged, at most."
    )
    slack: float = Field(
        default=2, ge=1, description="An honest key may send only the strangest 1 / slack of real items."
    )
    tolerance: float = Field(
        default=1, ge=1, description="Divides the evidence of every item. An audit tunes it; 40 flags nobody."
    )
    across_keys: bool = Field(
        default=True, description="Test new keys more strictly while several are suspect."
    )
    throttle_rate: PositiveFloat = Field(default=0.1, description="Queries per second of a throttled key.")
    missing: float = Field(
        default=0, ge=0, lt=1, description="The share of features that honest keys leave at 0, if over 0.1."
    )

    adjustable: ClassVar = frozenset(
        {"action", "false_alarm", "across_keys", "slack", "tolerance", "throttle_rate"}
    )
    _detector: Detector
    _detector_at: Callable[[float], Detector]  # by tolerance

    @classmethod
    def as_candidate(cls, queries_per_key: int) -> dict[str, Any]:
        return {}

    @property
    def detector(self) -> Detector:
        return self._detector

    def fit(self, victim: Predictor, pool: Graph | None) -> State:
        if pool is not None:
            name = type(self).__name__.lower()
            raise BadSetting(f"{name} takes no --pool: it learns from the victim's own data alone")
        return fit_detector(victim, self.missing)

    def attach(self, victim: Predictor, state: State) -> None:
        self._attach_detector(victim, state)

    def _attach_detector(self, victim: Predictor, state: State, outliers: float = 0) -> None:
        self._detector_at = partial(Detector, victim, state, self.slack, outliers=outliers)
        self._detector = self._detector_at(self.tolerance)

    def tuned_to(self, customers: Iterable[Sequence[Query]]) -> dict[str, Any]:
        return {"tolerance": least_tolerance(self._detector_at, self.watch(), customers, self.tolerance)}

    def watch(self) -> Watch:
        signals = self._detector.signals
        return Watch(self.false_alarm, self.action, self.throttle_rate, signals, self.across_keys)

    def evidence(self, queries: Sequence[Query], secret: bytes) -> list[Evidence]:
        return self._detector.evidence(queries, secret)
