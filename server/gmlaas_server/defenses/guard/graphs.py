"""Measures of a whole graph that hardly change with noise, scale or blank nodes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from sklearn.cluster import KMeans

from gmlaas_server.defense_parts.structure import Structure, structure_of
from gmlaas_server.defenses.guard.drifts import FeatureSizes
from gmlaas_server.defenses.guard.encoding import Encoding
from gmlaas_server.defenses.guard.parts import Array, Part, Reading
from gmlaas_server.defenses.guard.prints import mixed
from gmlaas_server.defenses.guard.wiring import DEGREES, Wiring, refined
from gmlaas_shared.query import Floats, Ints, Query

KINDS = 64
TEXTURES = 4 * DEGREES
NEAR = 0.8
BLANK = 0.2  # a node whose features are this much shorter than those of its graph has none


@dataclass(frozen=True)
class GraphScorer(Part):
    """A node's kind is the nearest of a few typical directions: its label, if features are one-hot.

    A node that is blank or near to none has a kind of its own, the last, which tells nothing of the wiring.
    """

    weights: Array  # [features], one over the typical size
    lowest: Array  # 0 for a feature that is never negative, where a negative value stands for a gap
    kinds: Array  # [kinds, features], of length 1
    nearness: Array  # the least cosine between a node and its kind
    rarity: Array  # [kinds + 1]
    texture_rarity: Array
    wiring: Wiring
    texture: Wiring  # with a node's degree and clustering as its kind

    @classmethod
    def fit(cls, real: Query, encoding: Encoding, random: np.random.Generator) -> Self:
        assert real.x is not None
        weights, structure = 1 / FeatureSizes.of(real.x).typical, structure_of(real)
        lowest = np.where(real.x.min(0) < 0, np.finfo(np.float32).min, 0).astype(np.float32)
        directions, blank = _directions(real.x * weights, structure)
        kinds = _typical(directions[~blank], random) if not blank.all() else directions[:1]
        cosines, textures = directions @ kinds.T, _textures(structure)
        nearness = min(NEAR, np.quantile(np.where(blank, 1, cosines.max(1)), 0.01))
        kind = _kinds(cosines, blank, nearness)
        rarity = _rarity(kind, len(kinds) + 1)
        rarity[-1] = rarity[kind].mean()
        return cls(
            weights=weights,
            lowest=lowest,
            kinds=kinds,
            nearness=np.array(nearness),
            rarity=rarity,
            texture_rarity=_rarity(textures, TEXTURES),
            wiring=Wiring.fit(structure, kind, len(kinds) + 1),
            texture=Wiring.fit(structure, textures, TEXTURES),
        )

    def read(self, queries: Sequence[Query]) -> Reading:
        query = Query.join(queries)
        assert query.x is not None
        structure = structure_of(query)
        groups, sizes, textures = structure.groups, structure.sizes, _textures(structure)
        directions, blank = _directions(np.maximum(query.x, self.lowest) * self.weights, structure)
        cosines = directions @ self.kinds.T
        kind = _kinds(cosines, blank, float(self.nearness))
        filled = np.bincount(groups, ~blank)
        measures = [
            np.bincount(groups, (1 - cosines.max(1)) * ~blank) / np.maximum(filled, 1),
            np.bincount(groups, self.rarity[kind]) / sizes,
            np.bincount(groups, self.texture_rarity[textures]) / sizes,
            np.arcsinh(self.wiring.misfit(structure, kind)),
            np.arcsinh(self.texture.misfit(structure, textures)),
            np.log(sizes),
            filled / sizes,
        ]
        # A token is a node's kind and its place in a shape, so no order of nodes or edges makes a new graph.
        places = refined(refined(mixed(structure.degrees + np.e) >> 32, structure.edges), structure.edges)
        shapes = mixed(np.bincount(groups, places)) >> 32
        tokens = (mixed(places * np.pi + shapes[groups] + kind * np.e) >> 32).astype(np.int64)
        return Reading(np.stack(measures, axis=1), tokens[~blank], filled.astype(np.int64))


def _directions(x: Array, structure: Structure) -> tuple[Floats, Array]:
    """Each node's features at length 1, and whether it is blank."""
    lengths = np.sqrt(np.einsum("ij,ij->i", x, x, dtype=np.float64))
    means = np.bincount(structure.groups, lengths) / structure.sizes
    directions = x / np.maximum(lengths, 1e-300)[:, None]
    return directions.astype(np.float32), lengths <= BLANK * means[structure.groups]


def _kinds(cosines: Array, blank: Array, nearness: float) -> Ints:
    unknown = blank | (cosines.max(1) < nearness)
    return np.asarray(np.where(unknown, cosines.shape[1], cosines.argmax(1)))


def _rarity(codes: Ints, count: int) -> Array:
    shares: Array = (np.bincount(codes, minlength=count) + 1) / len(codes)
    return np.asarray(-np.log(shares))


def _textures(structure: Structure) -> Ints:
    clustering_level = (3 * structure.clustering + 0.5).astype(int)
    return np.asarray(4 * np.minimum(structure.degrees, DEGREES - 1) + clustering_level)


def _typical(directions: Floats, random: np.random.Generator) -> Floats:
    """The distinct ones if they are few, else the centres of clusters."""
    rows = np.ascontiguousarray(directions)
    _, firsts, counts = np.unique(rows.view(f"V{rows[0].nbytes}"), return_index=True, return_counts=True)
    if len(firsts) <= KINDS:
        return rows[firsts]
    clusters = KMeans(KINDS, n_init=1, max_iter=20, random_state=random.integers(2**31))
    centres = clusters.fit(rows[firsts], sample_weight=counts).cluster_centers_
    return np.asarray(centres / (np.linalg.norm(centres, axis=1, keepdims=True) + 1e-12), np.float32)
