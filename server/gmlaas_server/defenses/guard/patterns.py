"""Measures of a graph whose nodes have codes, or whose edges have fields."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from gmlaas_server.defenses.guard.drifts import FeatureSizes
from gmlaas_server.defenses.guard.encoding import Encoding
from gmlaas_server.defenses.guard.graphs import GraphScorer
from gmlaas_server.defenses.guard.parts import Array, Part, Reading
from gmlaas_shared.query import Floats, Query

FLOOR = 0.2  # of a feature's typical size, below which it is off
MAX_SPARED = 16  # coded columns that may each be the broken one


@dataclass(frozen=True)
class PatternScorer(Part):
    """Adds to `GraphScorer` how many of a graph's nodes have a pattern that no real node has.

    A pattern is the set of encoded features that are on: the node's own, or those with its edges' too.
    Any one coded column may be broken, so each is left out in turn and the best result counts.
    """

    graphs: GraphScorer
    floors: Array  # [features]
    words: Array  # [features + 1, patterns]: a pattern's hash is the sum of its words and the last row
    hashes: Array  # of the real patterns, sorted
    counts: Array

    @classmethod
    def fit(cls, real: Query, encoding: Encoding, random: np.random.Generator) -> Self:
        assert real.x is not None
        columns, width = encoding.sources(), len(encoding.node_codes)
        spared = np.flatnonzero(encoding.node_codes)[:MAX_SPARED] if encoding.node_codes.any() else [-1]
        kept, of_node = columns[:, None] != spared, columns[:, None] < width
        read = np.hstack([kept & of_node, kept, ~of_node])
        words = random.integers(2**36, size=(len(read) + 1, read.shape[1])).astype(np.float64)
        words[:-1] *= read
        floors = FLOOR * FeatureSizes.of(real.x).typical
        hashes, counts = np.unique(_hashes(real.x, floors, words), return_counts=True)
        return cls(GraphScorer.fit(real, encoding, random), floors, words, hashes, counts)

    def read(self, queries: Sequence[Query]) -> Reading:
        query = Query.join(queries)
        assert query.x is not None and query.batch is not None
        hashes = _hashes(query.x, self.floors, self.words)
        places = self.hashes.searchsorted(hashes).clip(max=len(self.hashes) - 1)
        counts = self.counts[places] * (self.hashes[places] == hashes)
        sizes = np.bincount(query.batch)
        starts = sizes.cumsum() - sizes
        unknown = np.add.reduceat(counts[:, :-1] == 0, starts) / (sizes[:, None] + 2)
        alone, with_edges = np.split(unknown, 2, axis=1)
        edges_commonness = np.add.reduceat(np.log1p(counts[:, -1]), starts) / sizes
        reading = self.graphs.read([query])
        measures = [reading.measures, alone.min(1), with_edges.min(1), edges_commonness]
        return reading._replace(measures=np.column_stack(measures))


def _hashes(x: Floats, floors: Array, words: Array) -> Array:
    """[nodes, patterns]. The sums are exact."""
    return np.asarray((np.abs(x) > floors) @ words[:-1] + words[-1])
