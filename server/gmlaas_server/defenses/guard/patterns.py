"""Further measures, for a model whose nodes have codes or whose edges have fields."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from gmlaas_server.defenses.guard.drifts import FeatureSizes
from gmlaas_server.defenses.guard.encoding import Encoding
from gmlaas_server.defenses.guard.graphs import GraphScorer
from gmlaas_server.defenses.guard.parts import Array, Part, Reading
from gmlaas_server.defenses.guard.rows import RowScorer
from gmlaas_shared.query import Floats, Query

FLOOR = 0.2  # of a feature's typical size, below which it is off
MAX_SPARED = 16  # coded columns that may each be the broken one


@dataclass(frozen=True)
class Patterns(Part):
    """How many of an item's nodes have a pattern that no real node has, and how usual their edges are.

    A pattern is the set of encoded features that are on: the node's own, its edges', or both.
    Any one coded column may be broken, so each is left out in turn and the best result counts.
    """

    floors: Array  # [features]
    words: Array  # [features + 1, patterns]: a pattern's hash is the sum of its words and the last row
    hashes: Array  # of the real patterns, sorted
    counts: Array
    rarity: Array  # [features], of the edges' codes, and 0 for the others

    @classmethod
    def fit(cls, real: Query, encoding: Encoding, random: np.random.Generator) -> Self:
        assert real.x is not None
        columns = encoding.sources()[:, None]
        of_node = columns < len(encoding.node_codes)
        coded = np.concatenate([encoding.node_codes, encoding.edge_codes])[columns] > 0
        # Numbers come and go under drift, so they make a pattern only where there are no codes.
        steady = coded | ~np.where(of_node, encoding.node_codes.any(), encoding.edge_codes.any())
        spared = np.flatnonzero(encoding.node_codes)[:MAX_SPARED]
        kept = columns != spared if len(spared) else np.ones_like(of_node)
        read = np.hstack([kept & of_node, kept, ~of_node]) & steady
        words = random.integers(2**36, size=(len(read) + 1, read.shape[1])).astype(np.float64)
        words[:-1] *= read
        floors = FLOOR * FeatureSizes.of(real.x).typical
        hashes, counts = np.unique(_hashes(real.x, floors, words), return_counts=True)
        shares: Floats = np.abs(real.x).mean(0) + 1e-4
        surprises: Floats = -np.log(shares)
        rarity = np.where((coded & ~of_node)[:, 0], surprises, 0)
        return cls(floors, words, hashes, counts, rarity)

    def added_to(self, reading: Reading, queries: Sequence[Query]) -> Reading:
        x = np.vstack([query.arrays()["x"] for query in queries])
        sizes = np.concatenate([_item_sizes(query) for query in queries])
        hashes = _hashes(x, self.floors, self.words)
        places = self.hashes.searchsorted(hashes).clip(max=len(self.hashes) - 1)
        counts = self.counts[places] * (self.hashes[places] == hashes)
        starts = sizes.cumsum() - sizes
        unknown = np.add.reduceat(counts[:, :-1] == 0, starts) / (sizes[:, None] + 2)
        alone, with_edges = np.split(unknown, 2, axis=1)
        of_edges = np.column_stack([np.log1p(counts[:, -1]), np.vecdot(x, self.rarity)])
        measures = [alone.min(1), with_edges.min(1), np.add.reduceat(of_edges, starts) / sizes[:, None]]
        return reading._replace(measures=np.column_stack([reading.measures, *measures]))


@dataclass(frozen=True)
class RowsWithPatterns(RowScorer):
    patterns: Patterns

    @classmethod
    def fit(cls, real: Query, encoding: Encoding, random: np.random.Generator) -> Self:
        plain = RowScorer.fit(real, encoding, random)
        return cls(**vars(plain), patterns=Patterns.fit(real, encoding, random))

    def read(self, queries: Sequence[Query]) -> Reading:
        return self.patterns.added_to(super().read(queries), queries)


@dataclass(frozen=True)
class GraphsWithPatterns(GraphScorer):
    patterns: Patterns

    @classmethod
    def fit(cls, real: Query, encoding: Encoding, random: np.random.Generator) -> Self:
        plain = GraphScorer.fit(real, encoding, random)
        return cls(**vars(plain), patterns=Patterns.fit(real, encoding, random))

    def read(self, queries: Sequence[Query]) -> Reading:
        return self.patterns.added_to(super().read(queries), queries)


def _item_sizes(query: Query) -> Array:
    return np.ones(query.node_count, np.int64) if query.batch is None else np.bincount(query.batch)


def _hashes(x: Floats, floors: Array, words: Array) -> Array:
    """[nodes, patterns]. The sums are exact."""
    return np.asarray((np.abs(x) > floors) @ words[:-1] + words[-1])
