"""Input validation."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeFloat, PrivateAttr

from gmlaas_server.defenses.base import Defense, State
from gmlaas_server.inference.predictor import Predictor
from gmlaas_shared.errors import Invalid
from gmlaas_shared.query import Query


class Range(NamedTuple):
    low: float
    high: float
    coded: NDArray[np.bool_]  # by column; empty if none is


class Validate(Defense, frozen=True):
    """Refuse, at no cost, features outside the range that the card publishes.

    That holds for edge features too. Edge weights may run from 0 to 1, or as far as the data's own do.
    Codes are left to the server, which checks them in any case.
    """

    summary = "refuses features outside the range that the card publishes"
    needs = "data"
    kinds = ("classes", "labels", "values")
    judges_keys = False
    randomised = False
    checks_range = True

    slack: NonNegativeFloat = Field(
        default=0, description="Allowed past either end, as a share of the range."
    )

    _ranges: dict[str, Range] = PrivateAttr()  # by input

    def attach(self, victim: Predictor, state: State) -> None:
        spec, weights = victim.network.spec, victim.data.graph.edge_weight
        self._ranges = {"x": self._range(*victim.data.feature_range, spec.categories)}
        if spec.edge_range:
            self._ranges["edge_attr"] = self._range(*spec.edge_range, spec.edge_categories)
        if spec.edge_weights and weights is not None:
            own = weights.cpu().numpy()
            self._ranges["edge_weight"] = self._range(
                float(own.min(initial=0)), float(own.max(initial=1)), ()
            )

    def _range(self, low: float, high: float, categories: tuple[int, ...]) -> Range:
        slack = self.slack * (high - low)
        return Range(low - slack, high + slack, np.array(categories) > 0)

    def check(self, query: Query) -> None:
        for name, (low, high, coded) in self._ranges.items():
            values = getattr(query, name)
            if values is None or not values.size or low <= values.min() <= values.max() <= high:
                continue
            outside = (values < low) | (values > high)
            if coded.any():
                outside &= ~coded
            if outside.any():
                place = np.unravel_index(outside.argmax(), values.shape)
                entry = name + "".join(f"[{index}]" for index in place)
                what = "weight" if name == "edge_weight" else "feature"
                raise Invalid(f"{entry} is {values[place]!s}, outside the {what} range {low:g} to {high:g}")
