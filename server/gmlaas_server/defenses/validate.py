"""Input validation."""

import numpy as np
from pydantic import Field, NonNegativeFloat, PrivateAttr

from gmlaas_server.defenses.base import Defense, State
from gmlaas_server.inference.predictor import Predictor
from gmlaas_shared.errors import Invalid
from gmlaas_shared.query import Query


class Validate(Defense, frozen=True):
    """Refuse, at no cost, features outside the range that the card publishes."""

    summary = "refuses features outside the range that the card publishes"
    needs = "data"
    judges_keys = False
    randomised = False
    checks_range = True

    slack: NonNegativeFloat = Field(
        default=0, description="Allowed past either end, as a share of the range."
    )

    _range: tuple[float, float] = PrivateAttr()

    def attach(self, victim: Predictor, state: State) -> None:
        low, high = victim.data.feature_range
        self._range = low - self.slack * (high - low), high + self.slack * (high - low)

    def check(self, query: Query) -> None:
        x, (low, high) = query.x, self._range
        if x is not None and not low <= x.min() <= x.max() <= high:
            row, column = np.unravel_index(((x < low) | (x > high)).argmax(), x.shape)
            raise Invalid(
                f"x[{row}][{column}] is {x[row, column]!s}, outside the feature range {low:g} to {high:g}"
            )
