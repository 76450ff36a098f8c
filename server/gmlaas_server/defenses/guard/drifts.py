"""How honest customers' data differs from the owner's. The detector learns to let all of these pass."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from gmlaas_server.defenses.guard.parts import Array
from gmlaas_shared.query import Floats, Ints, Query


@dataclass(frozen=True)
class FeatureSizes:
    """What each feature is like in real rows."""

    typical: Floats  # the median size of its values that are not zero
    deviation: Floats
    span: Floats

    @classmethod
    def of(cls, x: Floats) -> Self:
        sizes, filled = np.sort(np.abs(x), axis=0), np.count_nonzero(x, axis=0)
        typical = sizes[len(x) - 1 - filled // 2, np.arange(x.shape[1])]
        typical[filled == 0] = np.median(typical[filled > 0]) if filled.any() else 1
        return cls(np.maximum(typical, 1e-12), x.std(0), np.ptp(x, axis=0))


def mild_drifts(
    query: Query, columns: FeatureSizes, missing: float, random: np.random.Generator
) -> list[Query]:
    """The query itself, then under what customers commonly do. `missing` is a share of features to drop."""
    assert query.x is not None
    x, deviation, step = query.x, columns.deviation, columns.deviation / 2 + 1e-12
    noise, chance = random.standard_normal(x.shape, np.float32), random.random(x.shape, np.float32)
    features = [
        x,
        x * (1 + 0.15 * noise),
        x + 0.15 * deviation * noise,
        x * 0.75,
        x * 1.3,
        x * random.uniform(0.8, 1.2, x.shape[1]),
        np.round(x / step) * step,
        x * (chance > max(missing, 0.1)),
        x * (random.random(x.shape[1]) > 0.1),  # whole columns are missing
    ]
    return _with_features(query, features)


def severe_drifts(query: Query, columns: FeatureSizes, random: np.random.Generator) -> list[Query]:
    """The query under faults that cost the model accuracy too."""
    assert query.x is not None
    x, typical, deviation, width = query.x, columns.typical, columns.deviation, query.x.shape[1]
    noise, chance = random.standard_normal(x.shape, np.float32), random.random(x.shape, np.float32)
    strength = random.random((len(x), 1), np.float32)
    filled = np.count_nonzero(x, axis=1, keepdims=True) / width
    step = 3 * np.median(typical)
    stuck = np.arange(width) == (deviation / typical * random.random(width)).argmax()
    features = [
        x + 0.2 * strength * typical * noise,
        x + 0.6 * strength * deviation * noise,
        x * 0.5,
        x * 2,
        x + deviation * random.uniform(-1, 1, width),  # each column has moved
        x + strength * deviation,
        x + 0.1 * strength * columns.span,
        np.round(x / step) * step if np.ptp(x) > step else x.round(),
        x.clip(*np.quantile(x, [0.05, 0.95], axis=0)),
        x * (chance > 0.4),
        x * (random.random(width) > 0.4),
        np.where(chance < 0.2, x.mean(0), x),  # gaps filled with the mean
        np.where(stuck, random.choice([-1, 1]) * typical, x),
        np.where((chance < strength * filled) & (x == 0), typical, x),  # stray features
        np.where(chance < 0.1 * filled, 100 * typical * noise, x),  # wild values
    ]
    queries = _with_features(query, features)
    if query.batch is not None:
        queries += [_fewer_edges(query, random), _more_edges(query, random)]
    return queries


def _with_features(query: Query, features: list[Array]) -> list[Query]:
    return [replace(query, x=x.astype(np.float32, copy=False)) for x in features]


def _fewer_edges(query: Query, random: np.random.Generator) -> Query:
    _, pairs = np.unique(np.sort(query.edges, axis=0), axis=1, return_inverse=True)
    kept = random.random(len(pairs)) > 0.1
    return query.keep_edges(kept[pairs])


def _more_edges(query: Query, random: np.random.Generator) -> Query:
    assert query.batch is not None
    sources = np.flatnonzero(random.random(len(query.batch)) < 0.05)
    return query.with_edges(
        np.hstack([query.edges, [sources, others_in_graph(query.batch, sources, random)]])
    )


def others_in_graph(batch: Ints, nodes: Ints, random: np.random.Generator) -> Ints:
    """For each of these nodes, a random one of its graph."""
    return random.integers(batch.searchsorted(batch[nodes]), batch.searchsorted(batch[nodes], "right"))
