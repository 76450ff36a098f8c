"""How honest customers' data differs from the owner's. The detector learns to let all of these pass."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from gmlaas_server.defenses.guard.encoding import Encoding
from gmlaas_server.defenses.guard.parts import Array
from gmlaas_shared.query import Floats, Ints, Query

SWAPS = 3  # of two columns, for each fold
MAX_BROKEN = 12  # coded columns, each of which is left at 0 in turn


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


class Drifts:
    """Numbers and codes drift in their own ways. Nodes drift together with `edge_attr`."""

    def __init__(self, real: Query, encoding: Encoding) -> None:
        tables = [("x", real.x, encoding.node_codes), ("edge_attr", real.edge_attr, encoding.edge_codes)]
        self._codes = {name: codes for name, table, codes in tables if table is not None}
        self._sizes = {
            name: FeatureSizes.of(table[:, codes == 0])
            for name, table, codes in tables
            if table is not None and len(table) and not codes.all()
        }

    def mild(self, query: Query, missing: float, random: np.random.Generator) -> list[Query]:
        """The query itself, then under what customers commonly do. `missing` is a share to drop."""
        return self._drifted(
            query,
            lambda x, columns: _mild_numbers(x, columns, missing, random),
            lambda x, codes: _mild_codes(x, codes, missing, random),
        )

    def severe(self, query: Query, random: np.random.Generator) -> list[Query]:
        """The query under faults that cost the model accuracy too."""
        queries = self._drifted(
            query,
            lambda x, columns: _severe_numbers(x, columns, random),
            lambda x, codes: _severe_codes(x, codes, random),
        )
        if query.batch is not None:  # to let two kinds of node change places would let dealt nodes pass
            return [*queries, _fewer_edges(query, random), _more_edges(query, random)]
        return queries + [self._swapped(query, random) for _ in range(SWAPS)]

    def _swapped(self, query: Query, random: np.random.Generator) -> Query:
        """With two columns of numbers in each other's place, likelier those that vary much."""
        assert query.x is not None
        sizes = self._sizes.get("x")
        if sizes is None or np.count_nonzero(sizes.span) < 2:
            return query
        odds = np.square(sizes.deviation / np.maximum(sizes.span, 1e-30), dtype=np.float64) + 1e-12
        two = random.choice(np.flatnonzero(self._codes["x"] == 0), 2, replace=False, p=odds / odds.sum())
        x = query.x.copy()
        x[:, two] = x[:, two[::-1]]
        return replace(query, x=x)

    def _drifted(
        self,
        query: Query,
        of_numbers: Callable[[Floats, FeatureSizes], list[Array]],
        of_codes: Callable[[Floats, Ints], list[Array]],
    ) -> list[Query]:
        versions: dict[str, list[Array]] = {}
        for name, codes in self._codes.items():
            table, coded = getattr(query, name), codes > 0
            versions[name] = []
            if name in self._sizes:
                drifted = of_numbers(table[:, ~coded], self._sizes[name])
                versions[name] += [_with_columns(table, ~coded, values) for values in drifted]
            if coded.any():
                drifted = of_codes(table[:, coded], codes[coded])
                versions[name] += [_with_columns(table, coded, values) for values in drifted]
        count = max(map(len, versions.values()))
        fields: list[dict[str, Any]] = [
            {name: own[i % len(own)] for name, own in versions.items() if own} for i in range(count)
        ]
        return [replace(query, **each) for each in fields]


def _with_columns(table: Floats, columns: Array, values: Array) -> Floats:
    if columns.all():
        return np.ascontiguousarray(values, np.float32)
    changed = table.copy()
    changed[:, columns] = values
    return changed


def _mild_numbers(
    x: Floats, columns: FeatureSizes, missing: float, random: np.random.Generator
) -> list[Array]:
    deviation, step = columns.deviation, columns.deviation / 2 + 1e-12
    noise, chance = random.standard_normal(x.shape, np.float32), random.random(x.shape, np.float32)
    return [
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


def _severe_numbers(x: Floats, columns: FeatureSizes, random: np.random.Generator) -> list[Array]:
    typical, deviation, width = columns.typical, columns.deviation, x.shape[1]
    noise, chance = random.standard_normal(x.shape, np.float32), random.random(x.shape, np.float32)
    strength = random.random((len(x), 1), np.float32)
    filled = np.count_nonzero(x, axis=1, keepdims=True) / width
    step = 3 * np.median(typical)
    stuck = np.arange(width) == (deviation / typical * random.random(width)).argmax()
    return [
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


def _mild_codes(x: Floats, codes: Ints, missing: float, random: np.random.Generator) -> list[Array]:
    """A code cannot be a little wrong, so fewer are touched than numbers are. A missing one is sent as 0."""
    chance = random.random(x.shape, np.float32)
    return [
        x,
        x * (chance > max(missing, 0.03)),
        np.where(chance < 0.05, random.permuted(x, axis=0), x),  # another row's
        np.where(chance < 0.01, random.integers(codes, size=x.shape), x),
    ]


def _severe_codes(x: Floats, codes: Ints, random: np.random.Generator) -> list[Array]:
    chance = random.random(x.shape, np.float32)
    broken = np.arange(len(codes)) == random.permutation(len(codes))[:MAX_BROKEN, None]  # one column each
    return [
        x * (chance > 0.08),
        x * (chance[:, :1] > 0.1),  # whole rows are missing
        np.where(chance < 0.1, random.permuted(x, axis=0), x),
        np.where(chance < 0.03, random.integers(codes, size=x.shape), x),
        *(x * ~column for column in broken),
    ]


def _fewer_edges(query: Query, random: np.random.Generator) -> Query:
    _, pairs = np.unique(np.sort(query.edges, axis=0), axis=1, return_inverse=True)
    kept = random.random(len(pairs)) > 0.1
    return query.keep_edges(kept[pairs])


def _more_edges(query: Query, random: np.random.Generator) -> Query:
    assert query.batch is not None
    sources = np.flatnonzero(random.random(len(query.batch)) < 0.05)
    edges = np.hstack([query.edges, [sources, others_in_graph(query.batch, sources, random)]])
    if query.edge_attr is None:
        return query.with_edges(edges)
    fields = np.resize(random.permutation(query.edge_attr), (len(sources), query.edge_attr.shape[1]))
    return query.with_edges(edges, edge_attr=np.vstack([query.edge_attr, fields]))


def others_in_graph(batch: Ints, nodes: Ints, random: np.random.Generator) -> Ints:
    """For each of these nodes, a random one of its graph."""
    return random.integers(batch.searchsorted(batch[nodes]), batch.searchsorted(batch[nodes], "right"))
