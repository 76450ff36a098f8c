"""Measures of a node's features that hardly change with noise, scale or gaps."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from scipy.sparse import csr_array
from sklearn.utils.extmath import randomized_range_finder

from gmlaas_server.defenses.guard.encoding import Encoding
from gmlaas_server.defenses.guard.levels import LEVELS, Levels
from gmlaas_server.defenses.guard.parts import Array, Part, Reading
from gmlaas_shared.query import Floats, Ints, Query

TOPICS, STRONG = 16, 160  # the ranks of the two tables of pairs
MAX_PAIRED = 3072  # tokens, the commonest
CHUNK = 2**20  # values of a large request that are read at once, since each takes about 60 bytes meanwhile
PRIOR = 2  # pairs, added to both the seen and the expected count


@dataclass(frozen=True)
class RowScorer(Part):
    """The main measures add up, over a row's pairs of tokens, how much more often real rows hold both than
    chance would have it. They are near 0 if features are drawn independently, whatever their frequencies.
    One takes in the broad topics of the data, and the other the pairs that belong closely together.

    Both tables of pairs have a low rank, so the cost is linear in a row's tokens. Only tokens that are there
    count, so a row with gaps is less informative, but hardly less plausible.
    """

    levels: Levels
    places: Array  # each token's row in the table; the last is for those that no real row has
    table: Array  # [known tokens + 1, TOPICS + STRONG + 4]: both factors, their own squares, rarity, and a 1

    @classmethod
    def fit(cls, real: Query, encoding: Encoding, random: np.random.Generator) -> Self:
        assert real.x is not None
        levels = Levels.fit(real.x)
        cells = levels.cells([real.x])
        tokens, lengths = levels.tokens(cells), cells.lengths
        counts = np.bincount(tokens, minlength=LEVELS * real.x.shape[1])
        known = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
        places = np.full(len(counts), len(known))
        places[known] = np.arange(len(known))
        starts = np.append(0, lengths.cumsum())
        held = csr_array(
            (np.ones(len(tokens), np.float32), places[tokens], starts), (len(lengths), len(known))
        )
        factors = _pair_factors(held[:, :MAX_PAIRED].toarray(), known[:MAX_PAIRED] // LEVELS, random)
        paired = np.column_stack([*factors, *((factor**2).sum(1) for factor in factors)])
        table = np.zeros((len(known) + 1, TOPICS + STRONG + 4), np.float32)
        table[: len(paired), :-2] = paired
        table[:-1, -2], table[:-1, -1] = np.log(len(lengths) / counts[known]), 1
        return cls(levels, places, table)

    def read(self, queries: Sequence[Query]) -> Reading:
        blocks = [query.x for query in queries if query.x is not None]
        if len(blocks) > 1 or blocks[0].size <= CHUNK:
            return self._read(blocks)
        chunks = np.array_split(blocks[0], min(len(blocks[0]), blocks[0].size // CHUNK + 1))
        return Reading(*map(np.concatenate, zip(*(self._read([chunk]) for chunk in chunks), strict=True)))

    def _read(self, blocks: list[Floats]) -> Reading:
        cells = self.levels.cells(blocks)
        tokens, lengths = self.levels.tokens(cells), cells.lengths
        places, starts = torch.from_numpy(self.places[tokens]), torch.from_numpy(lengths.cumsum() - lengths)
        sums = F.embedding_bag(places, torch.from_numpy(self.table), starts, mode="sum").numpy()
        squares = np.square(sums[:, :-4])
        pairs = np.add.reduceat(squares, [0, TOPICS], axis=1) - sums[:, -4:-2]
        rarity, known = sums[:, -2], sums[:, -1]
        divisor = np.maximum(known, 1)
        measures = np.empty((len(lengths), 5))
        measures[:, :2] = np.arcsinh(pairs / divisor[:, None])
        measures[:, 2] = rarity / divisor
        measures[:, 3] = np.log1p(known)
        measures[:, 4] = np.maximum(lengths - known - 1, 0) / (lengths + 1)  # any one column may be broken
        return Reading(measures, tokens, lengths)


def _pair_factors(held: Floats, columns: Ints, random: np.random.Generator) -> list[Floats]:
    """Factors of the tokens' pointwise mutual information, and of the square of its positive part."""
    related = columns[:, None] != columns  # a column's levels exclude each other in any row
    seen, shares = (held.T @ held) * related, held.sum(0) / held.sum()
    expected = np.outer(seen.sum(0), seen.sum(0)) * related
    expected *= seen.sum() / max(expected.sum(), 1)

    def centred(pairs: Floats) -> Floats:
        means = pairs @ shares
        return np.asarray((pairs - means[:, None] - means + shares @ means) * related)

    information = centred(np.log((seen + PRIOR) / (expected + PRIOR)))
    strong = centred(np.maximum(information, 0) ** 2)
    return [_factor(information, shares, TOPICS, random), _factor(strong, shares, STRONG, random)]


def _factor(pairs: Floats, shares: Floats, rank: int, random: np.random.Generator) -> Floats:
    """L, such that L L' is near the positive eigenvalues' part of `pairs`, above all for common tokens."""
    factor, weights = np.zeros((len(pairs), rank), np.float32), shares ** (1 / 3)
    if not pairs.any():
        return factor
    weighted, size = pairs * np.outer(weights, weights), min(len(pairs), 2 * rank + 32)
    basis = randomized_range_finder(weighted, size=size, n_iter=3, random_state=random.integers(2**31))
    values, vectors = np.linalg.eigh(basis.T @ weighted @ basis)
    found = basis @ (vectors * np.sqrt(np.maximum(values, 0)))[:, -rank:]
    factor[:, : found.shape[1]] = found / weights[:, None]
    return factor
