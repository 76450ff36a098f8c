"""The one query type of node, link and graph tasks, its answer, and the rules a query must meet."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gmlaas_shared.card import Card
from gmlaas_shared.errors import Invalid, TooLarge
from gmlaas_shared.graphs.base import FIELDS, BaseGraph

Floats = NDArray[np.float32]
Ints = NDArray[np.int64]

INPUTS: dict[str, str] = {name: layout.datatype for name, layout in FIELDS.items()}
# The input by which each task says what to answer. All other inputs are common to the tasks.
ROW_INPUTS = {"node": "nodes", "link": "pairs", "graph": "batch"}
TASK_INPUTS = {
    task: [name for name in FIELDS if name == own or name not in ROW_INPUTS.values()]
    for task, own in ROW_INPUTS.items()
}


@dataclass(frozen=True)
class Query(BaseGraph[NDArray[Any]]):
    """A graph in numpy arrays: the caller's (`x`, `edge_index`) or, without `x`, ids on the hosted one."""

    @property
    def edges(self) -> Ints:
        return np.empty((2, 0), np.int64) if self.edge_index is None else self.edge_index

    def digest(self, new_hash: Callable[[], Any] = hashlib.sha256) -> str:
        digest = new_hash()
        for name, array in self.arrays().items():
            if array.size:
                digest.update(f"{name}{array.shape}".encode())
                digest.update(np.ascontiguousarray(array).data.cast("B"))
        return str(digest.hexdigest())


@dataclass(frozen=True, slots=True)
class Answer:
    labels: Ints  # [rows]
    probs: Floats | None = None  # [rows, classes]

    def arrays(self) -> dict[str, Floats | Ints]:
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
    if name == "x":
        return entries * card.features
    return 2 * entries if layout and layout.paired else entries


def inputs_taken(card: Card) -> list[str]:
    return [name for name in TASK_INPUTS[card.task] if name != "nodes" or card.hosted_nodes]


def _check_inputs(given: dict[str, Floats | Ints], card: Card) -> None:
    allowed = TASK_INPUTS[card.task]
    for name in given:
        if name not in allowed:
            raise Invalid(f"a {card.task} model takes {', '.join(allowed)}, not {name}")
    if "nodes" in given and len(given) > 1:
        raise Invalid("nodes names ids on the hosted graph, and excludes x and edge_index")
    for name in given:
        if FIELDS[name].axis == "edge" and "x" not in given:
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
    cap = card.limits.max_magnitude
    if not (-cap <= x.min() and x.max() <= cap):  # false for NaN too
        row, column = np.argwhere(~(np.abs(x) <= cap))[0]
        raise Invalid(
            f"x[{row}][{column}] is {x[row, column]:g}: features must be finite (no NaN or infinity) "
            f"and at most {cap:g} in magnitude"
        )
    return len(x)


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
