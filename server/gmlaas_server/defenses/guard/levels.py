"""A row of features as tokens, which noise, rounding and scale seldom change."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from gmlaas_server.defenses.guard.drifts import FeatureSizes
from gmlaas_server.defenses.guard.parts import Array, Part
from gmlaas_server.evidence import MAX_FEATURES
from gmlaas_shared.query import Floats, Ints

# In units of a feature's typical size.
FLOOR = 0.45  # below this a value is taken for noise
QUIET = 0.6  # a row whose values are smaller than this is scaled up to it
CLEAR = 0.9  # noise does not lift a value from under the floor to this

LEVELS = 6  # low, high and far out, for each sign
NEVER = 1e3  # a relative size that no value has


class Cells(NamedTuple):
    """The values of some rows that stand out from zero, row by row."""

    columns: Ints
    values: Floats  # in units of the typical size
    lengths: Ints  # [rows]


@dataclass(frozen=True)
class Levels(Part):
    """One token for each feature that stands out from zero, with its sign and level.

    Whether a value is high or low is judged against the rest of its row, so the row's scale plays no part.
    """

    weights: Array  # [features], one over the typical size
    limits: Array  # the size from which a value is far out
    middles: Array  # the log of the relative size from which it is high
    sparse: Array  # whether the feature is mostly zero
    most_on: Array  # how many such features a real row has, at most

    @classmethod
    def fit(cls, x: Floats) -> Self:
        typical, filled = FeatureSizes.of(x).typical, np.count_nonzero(x, axis=0)
        sizes, sparse = np.abs(x) / typical, filled < len(x) / 2
        most_on = min(np.count_nonzero(x[:, sparse], axis=1).max(), MAX_FEATURES)
        levels = cls(1 / typical, 3 * np.maximum(sizes.max(0), 1), np.empty(0), sparse, np.array(most_on))

        cells = levels.cells([x])
        relative, _ = levels._relative(cells)
        counts = np.bincount(cells.columns, minlength=x.shape[1])
        by_column = np.append(relative[np.lexsort((relative, cells.columns))], 0)
        middles = by_column[counts.cumsum() - (counts + 1) // 2] + 1e-3
        # A feature that has one value has one level, which noise would otherwise decide.
        middles[np.isclose(sizes, 1).sum(0) >= filled / 2] = NEVER
        return replace(levels, middles=middles.astype(np.float32))

    def cells(self, blocks: Sequence[Floats]) -> Cells:
        """Of the rows of all the blocks, at a cost that follows their non-zero values."""
        columns, values, lengths = _non_zero(blocks)
        values = values * self.weights[columns]
        # Where most of a row's energy is. Without this, faint noise would pass for an empty row.
        energies = np.minimum(np.square(values, dtype=np.float64), 1)
        loudness = np.sqrt(_totals(energies**2, lengths) / (_totals(energies, lengths) + 1e-300))
        if (loudness[lengths > 0] < QUIET).any():
            values = (values * (QUIET / loudness.clip(1e-100, QUIET)).repeat(lengths)).astype(np.float32)
        if (kept := np.abs(values) > FLOOR).all():
            return Cells(columns, values, lengths)
        return Cells(columns[kept], values[kept], _totals(kept.astype(np.int64), lengths))

    def tokens(self, cells: Cells) -> Ints:
        relative, far = self._relative(cells)
        levels = np.where(far, 2, relative > self.middles[cells.columns])
        return np.asarray(LEVELS * cells.columns + 3 * (cells.values < 0) + levels)

    def switched_on(self, x: Floats) -> list[tuple[Ints, Array]]:
        """Each row's features that are mostly zero in real rows, and whether each is clearly there.

        A row with more than any real one has moved as a whole, as under an offset, and counts as having none.
        """
        columns, values, lengths = self.cells([x])
        sparse, clear, found = self.sparse[columns], np.abs(values) > CLEAR, []
        for end, length in zip(lengths.cumsum(), lengths, strict=True):
            own = end - length + np.flatnonzero(sparse[end - length : end])
            own = own if len(own) <= self.most_on else own[:0]
            found.append((columns[own], clear[own]))
        return found

    def _relative(self, cells: Cells) -> tuple[Array, Array]:
        """The log of each value's size against its row's, and whether it is far out."""
        sizes = np.abs(cells.values)
        far = sizes > self.limits[cells.columns]
        logs = np.log(sizes) * ~far
        means = _totals(logs, cells.lengths) / np.maximum(cells.lengths, 1)
        return logs - means.repeat(cells.lengths), far


def _non_zero(blocks: Sequence[Floats]) -> Cells:
    """Copying the blocks into one would cost more than all that follows."""
    places, values, start, width = [], [], 0, blocks[0].shape[1]
    for block in blocks:
        flat = block.ravel()
        found = (flat != 0).nonzero()[0]
        places.append(found + start)
        values.append(flat[found])
        start += len(flat)
    columns, row_starts = np.concatenate(places), np.arange(0, start + 1, width)
    bounds = columns.searchsorted(row_starts)
    lengths = bounds[1:] - bounds[:-1]
    return Cells(columns - row_starts[:-1].repeat(lengths), np.concatenate(values), lengths)


def _totals(values: Array, lengths: Ints) -> Array:
    """The sum of each run of `lengths` values. A run may be empty."""
    sums, filled = np.zeros(len(lengths), values.dtype), lengths > 0
    sums[filled] = np.add.reduceat(values, (lengths.cumsum() - lengths)[filled])
    return sums
