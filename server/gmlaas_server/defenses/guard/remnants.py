"""What is left of rows of small numbers, once a client has rounded them to whole ones."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from gmlaas_server.defenses.guard.parts import Array, Part
from gmlaas_shared.query import Floats, Query

GROWTH = 2  # a new row's value may be this many times its column's largest


@dataclass(frozen=True)
class Remnants(Part):
    """Most such rows are blank, which says nothing, and the rest look like probes of one feature.

    No calibration can let those pass and still catch probes. So they are known by their very values.
    """

    bounds: Array  # [2, features]: the least and the most that each rounds to
    most: Array  # values that are left in one row

    @classmethod
    def fit(cls, real: Query) -> Self | None:
        """None unless rounding blanks most nodes."""
        assert real.x is not None
        left = np.count_nonzero(real.x.round(), axis=1)[real.x.any(1)]
        if real.batch is not None or not len(left) or np.median(left) > 0:
            return None
        ends = np.array([real.x.min(0).clip(max=0), real.x.max(0).clip(min=0)])
        return cls((GROWTH * ends).round(), np.array(left.max()))

    def among(self, x: Floats, lengths: Array) -> Array:
        """The numbers of the rows that could be such. `lengths` counts the tokens of each row."""
        rows = np.flatnonzero(lengths <= self.most)
        values = x[rows]
        return np.asarray(rows[(values == values.round().clip(*self.bounds)).all(1)])
