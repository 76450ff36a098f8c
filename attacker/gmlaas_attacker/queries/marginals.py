"""The distribution of each column by itself."""

from typing import NamedTuple

import torch
from torch import Tensor

QUANTILES = 1024  # enough to keep rare codes


class Marginals(NamedTuple):
    quantiles: Tensor  # [groups, QUANTILES, columns]. Each is a value that occurs, so codes stay codes.

    @staticmethod
    def of(values: Tensor, groups: Tensor, count: int) -> "Marginals":
        """From [rows, columns], apart for each of `count` groups of rows. An empty one is like all rows."""
        levels, quantiles = (torch.arange(QUANTILES).double() + 0.5) / QUANTILES, []
        for group in range(count):
            own = values[groups == group] if (groups == group).any() else values
            quantiles.append(own.sort(0).values[(levels * len(own)).long()])
        return Marginals(torch.stack(quantiles))

    def at(self, groups: Tensor, levels: Tensor) -> Tensor:
        """Rows of these groups. `levels`, [rows, columns], are each value's rank from 0 to 1."""
        places = (levels * QUANTILES).long().clamp(max=QUANTILES - 1)
        return self.quantiles[groups[:, None], places, torch.arange(levels.shape[1])]
