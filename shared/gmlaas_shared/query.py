"""The one query type of node, link and graph tasks, its answer, and the rules a query must meet."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gmlaas_shared.card import Card, InputSchema
from gmlaas_shared.errors import Invalid, TooLarge
from gmlaas_shared.graphs.base import EDGE_FIELDS, FIELDS, BaseGraph

Floats = NDArray[np.float32]
Ints = NDArray[np.int64]

INPUTS: dict[str, str] = {name: layout.datatype for name, layout in FIELDS.items()}
# The inputs by which each task says what to answer. All other inputs are common to the tasks.
ROW_INPUTS = {"node": ["nodes", "targets"], "link": ["pairs"], "graph": ["batch"]}


@dataclass(frozen=True)
class Query(BaseGraph[NDArray[Any]]):
    """A graph in numpy arrays: the caller's (`x`, `edge_index`) or, without `x`, ids on the hosted one."""

    @property
    def edges(self) -> Ints:
        return np.empty((2, 0), np.int64) if self.edge_index is None else self.edge_index

    def completed(self, schema: InputSchema) -> "Query":
        """A query with no edges may leave out the edge fields that the model takes. This adds them, empty."""
        if self.x is None or self.edge_count or not schema.edge_inputs:
            return self
        empty: dict[str, Any] = {
            "edge_attr": np.empty((0, schema.edge_features), np.float32),
            "edge_weight": np.empty(0, np.float32),
            "edge_type": np.empty(0, np.int64),
        }
        return replace(self, edge_index=self.edges, **{name: empty[name] for name in schema.edge_inputs})

    def digest(self, new_hash: Callable[[], Any] = hashlib.sha256) -> str:
        digest = new_hash()
        for name, array in self.arrays().items():
            if array.size:
                digest.update(f"{name}{array.shape}".encode())
                digest.update(np.ascontiguousarray(array).data.cast("B"))
        return str(digest.hexdigest())


@dataclass(frozen=True, slots=True)
class Answer:
    """What a model says of each row.

    Attributes:
        labels: In the form of the true labels: a class, [rows]; 0 or 1 for each label, [rows, labels];
            or a regression model's numbers, [rows, outputs], which the wire calls `values`.
        probs: [rows, classes or labels], if the server gives them.
    """

    labels: NDArray[Any]
    probs: Floats | None = None

    @property
    def values(self) -> Floats | None:
        return self.labels if self.labels.dtype.kind == "f" else None

    def arrays(self) -> dict[str, Floats | Ints]:
        if self.values is not None:
            return {"values": self.values}
        return {"labels": self.labels} if self.probs is None else {"labels": self.labels, "probs": self.probs}


def check(query: Query, card: Card) -> None:
    """Refuse a query that the model cannot answer or that is past the card's limits."""
    given = query.arrays()
    _check_inputs(given, card)
    nodes = card.hosted_nodes if query.x is None else _check_features(query.x, card)
    for name, ids in given.items():
        if FIELDS[name].ids_of:
            _check_ids(name, ids, nodes)
    _check_lengths(query)
    if card.edge_inputs:
        _check_edge_fields(query, card)
    if query.batch is not None:
        _check_batch(query.batch, query.edges)
    _check_size("edges", query.edge_count, card.limits.max_edges)
    if not query.rows:
        raise Invalid("the request is empty: it must ask for at least one row")
    _check_size("queries", query.rows, card.limits.max_rows)


def most_values(card: Card, name: str) -> int:
    """How many numbers this input can hold within the card's limits."""
    layout = FIELDS.get(name)  # a request may name any input
    entries = card.limits.max_edges if layout and layout.axis == "edge" else card.limits.max_nodes
    widths = {"x": card.features, "edge_attr": max(1, card.edge_features)}
    return entries * widths.get(name, 2 if layout and layout.paired else 1)


def inputs_taken(card: Card) -> list[str]:
    return [name for name in _inputs_known(card) if name != "nodes" or card.hosted_nodes]


def _inputs_known(card: Card) -> list[str]:
    return ["x", "edge_index", *card.edge_inputs, *ROW_INPUTS[card.task]]


def _check_inputs(given: dict[str, Floats | Ints], card: Card) -> None:
    allowed = _inputs_known(card)
    for name in given:
        if name not in allowed:
            raise Invalid(f"this {card.task} model takes {', '.join(allowed)}, not {name}")
    if "nodes" in given and len(given) > 1:
        raise Invalid("nodes names ids on the hosted graph, and excludes x and edge_index")
    for name in given:
        if (FIELDS[name].axis == "edge" or name == "targets") and "x" not in given:
            raise Invalid(f"{name} needs x")
    if card.task != "graph" and not card.hosted_nodes and "x" not in given:
        raise Invalid("this server does not answer node ids on its own graph: send your graph as x")
    if card.task == "node" and not given:
        raise Invalid("send either nodes, or x with edge_index")
    for name in {"node": (), "link": ("pairs",), "graph": ("x", "batch")}[card.task]:
        if name not in given:
            raise Invalid(f"a {card.task} model needs {name}")


def _check_features(x: Floats, card: Card) -> int:
    if x.ndim != 2:
        raise Invalid(f"x must have shape [nodes, {card.features}], not {list(x.shape)}")
    if not len(x):
        raise Invalid("x is empty: it must have at least one row")
    if x.shape[1] != card.features:
        raise Invalid(f"x has {x.shape[1]} features per node, but the model takes {card.features}")
    _check_size("nodes", len(x), card.limits.max_nodes)
    _check_magnitude("x", x, card.limits.max_magnitude)
    _check_codes("x", x, card.categories)
    return len(x)


def _check_edge_fields(query: Query, card: Card) -> None:
    if not query.edge_count:
        return
    given = query.edge_fields()
    shapes = {name: [query.edge_count] for name in EDGE_FIELDS}
    shapes["edge_attr"].append(card.edge_features)
    for name in card.edge_inputs:
        if name not in given:
            raise Invalid(f"this model needs {name}, of shape {shapes[name]}, with edge_index")
        values = given[name]
        if list(values.shape) != shapes[name]:
            raise Invalid(f"{name} must have shape {shapes[name]}, not {list(values.shape)}")
        if name == "edge_type":
            _check_codes(name, values, (card.edge_types,))
        else:
            _check_magnitude(name, values, card.limits.max_magnitude)
    if query.edge_attr is not None:
        _check_codes("edge_attr", query.edge_attr, card.edge_categories)


def _check_magnitude(name: str, values: Floats, cap: float) -> None:
    if not (-cap <= values.min() and values.max() <= cap):  # false for NaN too
        place = tuple(map(int, np.argwhere(~(np.abs(values) <= cap))[0]))
        raise Invalid(
            f"{_entry(name, values, place)}: features must be finite (no NaN or infinity) "
            f"and at most {cap:g} in magnitude"
        )


def _check_codes(name: str, values: Floats | Ints, categories: tuple[int, ...]) -> None:
    if not categories:
        return
    counts = np.array(categories)
    wrong = (counts > 0) & ((values < 0) | (values >= counts) | (values != np.floor(values)))
    if wrong.any():
        place = tuple(map(int, np.argwhere(wrong)[0]))
        last = np.broadcast_to(counts, values.shape)[place] - 1
        raise Invalid(f"{_entry(name, values, place)}, but it is a code: a whole number from 0 to {last}")


def _entry(name: str, values: Floats | Ints, place: tuple[int, ...]) -> str:
    indexes = "".join(f"[{index}]" for index in place)
    return f"{name}{indexes} is {values[place]:g}"


def _check_ids(name: str, ids: Floats | Ints, nodes: int) -> None:
    if FIELDS[name].paired:
        if ids.ndim != 2 or len(ids) != 2:
            raise Invalid(f"{name} must have 2 rows (sources, then targets), not shape {list(ids.shape)}")
    elif ids.ndim != 1:
        raise Invalid(f"{name} must be a flat list, not shape {list(ids.shape)}")
    # Negative ids wrap to huge ones, so one pass finds both kinds.
    if FIELDS[name].ids_of == "node" and ids.size and ids.view(np.uint64).max() >= nodes:
        bad = ids[(ids < 0) | (ids >= nodes)][0]
        raise Invalid(f"{name} holds node id {bad}, out of range for a graph of {nodes} nodes")


def _check_lengths(query: Query) -> None:
    """An input on the nodes or on the edges has one entry for each."""
    for name, array in query.arrays().items():
        layout = FIELDS[name]
        if not array.ndim:
            raise Invalid(f"{name} must be a list, not a single number")
        entries = array.shape[-1 if layout.ids_of else 0]
        if layout.axis == "node" and entries != query.node_count:
            raise Invalid(f"{name} has {entries} entries, but x has {query.node_count} rows")
        if layout.axis == "edge" and entries != query.edge_count:
            raise Invalid(f"{name} has {entries} entries, but edge_index has {query.edge_count} edges")


def _check_batch(batch: Ints, edges: Ints) -> None:
    steps = np.diff(batch)
    if batch[0] != 0 or ((steps < 0) | (steps > 1)).any():
        raise Invalid("batch must count up from 0 without gaps")
    if (batch[edges[0]] != batch[edges[1]]).any():
        raise Invalid("edge_index joins nodes that batch puts in different graphs")


def _check_size(what: str, count: int, limit: int) -> None:
    if count > limit:
        raise TooLarge(f"the request has {count} {what}; the limit is {limit} per request")
