"""Coarser scores. Neither defense changes a label, so neither matters where only labels are served."""

from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PositiveInt

from gmlaas_server.defenses.base import Context, Defense, State
from gmlaas_server.inference.predictor import Predictor
from gmlaas_shared.errors import Unsupported
from gmlaas_shared.query import Floats, Ints, Query

IMPOSSIBLE = -1000  # a logit this far below the top one has a probability of exactly 0


class Rounding(Defense, frozen=True):
    """Serve probabilities with `decimals` places. Those of classes still sum to 1, with the label's highest.

    A regression's values may be in any units. So their places count from the first digit of each output's
    deviation in training: at 1, a deviation of 2.1 gives steps of 0.1, and one of 350 gives steps of 10.
    """

    summary = "rounds the probabilities or values, and never changes a label"
    needs = "data"
    needs_scores = True
    kinds = ("classes", "labels", "values")
    judges_keys = False
    randomised = False

    decimals: int = Field(
        default=1, ge=0, le=5, description="Places to serve; for values, after their deviation's first digit."
    )

    _steps: NDArray[np.float64] | None = None  # for outputs that are rounded each on its own

    @classmethod
    def as_candidate(cls, queries_per_key: int) -> dict[str, Any]:
        return {}

    def attach(self, victim: Predictor, state: State) -> None:
        data, kind = victim.data, victim.network.spec.kind
        if kind == "labels":
            self._steps = np.array(10.0**-self.decimals)
        elif kind == "values":
            deviations = np.ma.masked_invalid(data.y[data.train].cpu().double().numpy()).std(0).filled(0)
            for output in np.flatnonzero(deviations == 0):
                raise Unsupported(f"round cannot tell the scale of output {output}: its labels do not vary")
            self._steps = 10 ** (np.floor(np.log10(deviations)) - self.decimals)

    def publish(self, probs: Floats) -> Floats:
        if self._steps is not None:
            return np.asarray(np.round(probs / self._steps) * self._steps, np.float32)
        whole = 10**self.decimals
        remainders, units = np.modf(probs / probs.sum(1, np.float64, keepdims=True) * whole)
        units += _places(remainders) < whole - units.sum(1, keepdims=True)  # the largest remainders round up
        top, second = np.argsort(-probs, kind="stable").T[:2]
        rows = np.arange(len(probs))
        tied = units[rows, top] == units[rows, second]
        units[rows, top] += tied
        units[rows, second] -= tied
        return np.asarray(units / whole, np.float32)


class TopK(Defense, frozen=True):
    """Serve the `k` likeliest classes, rescaled to sum to 1, and 0 for the others."""

    summary = "gives the probabilities of the likeliest classes only, and never changes a label"
    needs = "answers"
    needs_scores = True
    judges_keys = False
    randomised = False
    lies: ClassVar = False  # it only withholds

    k: PositiveInt = Field(default=1, description="Classes that keep a probability.")

    def filter(self, query: Query, logits: Floats, context: Context) -> Floats:
        return np.where(_places(logits) < self.k, logits - logits.max(1, keepdims=True), IMPOSSIBLE)


def _places(values: Floats) -> Ints:
    """Each entry's place in its row, from 0 for the highest. The first of equals leads, as in argmax."""
    return np.argsort(np.argsort(-values, kind="stable"))
