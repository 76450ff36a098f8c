"""Finding the members of some groups, at a cost that depends on their size alone."""

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]


class Groups:
    """Items sorted by their owner, such as the edges of each graph, or the edges into each node."""

    def __init__(self, owners: Ints, count: int) -> None:
        self._order = np.argsort(owners, kind="stable")
        self.sizes = np.bincount(owners, minlength=count)
        self.starts = starts_of(self.sizes)

    def members(self, groups: Ints) -> Ints:
        """The items of these groups, one group after another."""
        sizes = self.sizes[groups]
        shifts = (self.starts[groups] - starts_of(sizes)).repeat(sizes)
        return self._order.take(np.arange(len(shifts)) + shifts)


def starts_of(sizes: Ints) -> Ints:
    return np.asarray(sizes.cumsum() - sizes)
