"""The fields of a graph, and the operations that carry all of them along.

To add a field, declare it on `BaseGraph` with its axis. Every operation then keeps it.
Change edges with `keep_edges` or `with_edges`: `replace` would leave the other edge fields as they were.
"""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from functools import cached_property
from itertools import accumulate
from typing import Annotated, Any, Literal, NamedTuple, Self, cast, get_args

import numpy as np

from gmlaas_shared.graphs.groups import Groups, Ints, starts_of

Axis = Literal["node", "edge", "row"]  # a row is one of the answer


class Layout(NamedTuple):
    axis: Axis  # the field has one entry for each of these
    datatype: Literal["FP32", "INT64"]
    # What its entries are the numbers of. Such ids run along the last dimension, values along the first.
    ids_of: Literal["node", "graph"] | None = None
    paired: bool = False  # each entry is two ids, so the shape is [2, entries]


@dataclass(frozen=True)
class BaseGraph[Array: Any]:  # numpy arrays or tensors
    """One graph or several side by side, and the rows to answer: its nodes, some by id, or its graphs.

    Never change its ids in place: operations keep the indexes that they build from them.

    Attributes:
        x: [nodes, features]. Without it, ids refer to a graph that is held elsewhere.
        edge_index: [2, edges], sources and then targets. Without it, every node is isolated.
        edge_attr: [edges, edge features].
        edge_weight: [edges].
        edge_type: [edges], counting from 0.
        nodes: [rows], the nodes to answer, of a graph that is held elsewhere.
        targets: [rows], the nodes of `x` to answer. The others only serve as their neighbours.
        pairs: [2, rows], the pairs of nodes to answer.
        batch: [nodes], the graph of each node, counting up from 0 without gaps.
    """

    x: Annotated[Array | None, Layout("node", "FP32")] = None
    edge_index: Annotated[Array | None, Layout("edge", "INT64", ids_of="node", paired=True)] = None
    _: KW_ONLY
    edge_attr: Annotated[Array | None, Layout("edge", "FP32")] = None
    edge_weight: Annotated[Array | None, Layout("edge", "FP32")] = None
    edge_type: Annotated[Array | None, Layout("edge", "INT64")] = None
    nodes: Annotated[Array | None, Layout("row", "INT64", ids_of="node")] = None
    targets: Annotated[Array | None, Layout("row", "INT64", ids_of="node")] = None
    pairs: Annotated[Array | None, Layout("row", "INT64", ids_of="node", paired=True)] = None
    batch: Annotated[Array | None, Layout("node", "INT64", ids_of="graph")] = None

    def arrays(self) -> dict[str, Array]:
        """The fields that are set. They are a network's keyword arguments."""
        return {name: array for name in FIELDS if (array := getattr(self, name)) is not None}

    def edge_fields(self) -> dict[str, Array]:
        """What its edges carry beside their two ends."""
        return {name: array for name in EDGE_FIELDS if (array := getattr(self, name)) is not None}

    @property
    def node_count(self) -> int:
        return 0 if self.x is None else len(self.x)

    @property
    def edge_count(self) -> int:
        return 0 if self.edge_index is None else int(self.edge_index.shape[1])

    @property
    def rows(self) -> int:
        """Rows of the answer, which is what a query costs."""
        if self.pairs is not None:
            return int(self.pairs.shape[1])
        if self.batch is not None:
            return int(self.batch[-1]) + 1 if len(self.batch) else 0
        chosen = self.nodes if self.targets is None else self.targets
        return self.node_count if chosen is None else len(chosen)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """The parts side by side with no edge between them, and their rows in order."""
        counts = {
            "node": [part.node_count for part in parts],
            "graph": [0 if part.batch is None else part.rows for part in parts],
        }
        joined = {}
        for name, layout in FIELDS.items():
            arrays = [getattr(part, name) for part in parts]
            given = [array for array in arrays if array is not None]
            if not given:
                continue
            if len(given) < len(parts) and layout.axis != "edge":  # a part may have no edges
                raise ValueError(f"cannot join graphs of which only some have {name}")
            if layout.ids_of:
                starts = accumulate(counts[layout.ids_of], initial=0)
                given = [ids + start for ids, start in zip(arrays, starts, strict=False) if ids is not None]
            joined[name] = cls._concatenate(given, -1 if layout.ids_of else 0)
        return cls(**joined)

    def take(self, rows: Array | Ints) -> Self:
        """These rows in order: graphs alone, pairs or ids with the whole graph, or a subgraph of nodes."""
        chosen = self._to_numpy(rows)
        if self.batch is not None:
            return self._take_graphs(chosen)
        if self._row_nodes is None:
            return self.subgraph(chosen)
        ids = {name: own.take(chosen, -1) for name, own in self._ids.items() if FIELDS[name].axis == "row"}
        return self._select({"row": chosen}, ids)

    def subgraph(self, nodes: Array | Ints) -> Self:
        """These distinct nodes in this order, with the edges and the rows that lie wholly among them.

        With `batch`, the nodes must come graph by graph, and each graph that has any is a row.
        """
        chosen = self._to_numpy(nodes)
        return self._subgraph(chosen, self.rows_among(chosen))

    def keep_edges(self, edges: Array | Ints) -> Self:
        """With only these edges and their fields. `edges` is a mask, or their numbers in a new order."""
        kept = np.arange(self.edge_count)[self._to_numpy(edges)]
        ids = {name: own.take(kept, -1) for name, own in self._ids.items() if FIELDS[name].axis == "edge"}
        return self._select({"edge": kept}, ids)

    def with_edges(self, edge_index: Array, **edge_fields: Array) -> Self:
        """With new edges in place of its own. Each other edge field that it has must be given for them."""
        for name in self.edge_fields():
            if name not in edge_fields:
                raise ValueError(f"the graph has {name}, so its new edges need {name} too")
        return replace(self, edge_index=edge_index, **edge_fields)

    def rows_among(self, nodes: Ints) -> Ints:
        """The numbers of the rows that `subgraph(nodes)` keeps, in its order."""
        if self.batch is not None:
            return np.unique(self._ids["batch"][nodes])
        if self._row_nodes is None:
            return nodes
        return np.flatnonzero(np.isin(self._row_nodes, nodes).all(0))

    def neighbourhood(
        self, row: int, hops: int, max_nodes: int | None = None, max_edges: int | None = None
    ) -> Self:
        """What a row's answer depends on, as a graph whose first row is that one."""
        if self.x is None:
            return self.take(np.array([row]))
        nodes = self.nodes_around(row, hops, max_nodes)
        rows = nodes if self.batch is None and self._row_nodes is None else np.array([row])
        return self._subgraph(nodes, rows, max_edges)

    def nodes_around(self, row: int, hops: int, limit: int | None = None) -> Ints:
        """The nodes of a row's graph, or those within `hops` of its node or pair, nearest first."""
        if self.batch is not None:
            return self._nodes_by_graph.members(np.array([row]))[:limit]
        own = [row] if self._row_nodes is None else self._row_nodes[:, row].tolist()
        nodes = frontier = np.array(list(dict.fromkeys(own)))  # a node may be paired with itself
        for _ in range(hops):
            sources = self._edges[0].take(self._edges_by_target.members(frontier))
            room = None if limit is None else max(0, limit - len(nodes))
            frontier = np.setdiff1d(sources, nodes)[:room]
            nodes = np.concatenate([nodes, frontier])
        return nodes

    def _take_graphs(self, graphs: Ints) -> Self:
        """A graph may be taken twice, so each one's node ids are shifted rather than looked up."""
        nodes, edges = self._nodes_by_graph.members(graphs), self._edges_by_graph.members(graphs)
        sizes = self._nodes_by_graph.sizes[graphs]
        ids = {"batch": np.arange(len(graphs)).repeat(sizes)}
        if self.edge_index is not None:
            shifts = starts_of(sizes) - self._nodes_by_graph.starts[graphs]
            ids["edge_index"] = self._edges.take(edges, 1) + shifts.repeat(self._edges_by_graph.sizes[graphs])
        return self._select({"node": nodes, "edge": edges, "row": graphs}, ids)

    def _subgraph(self, nodes: Ints, rows: Ints, max_edges: int | None = None) -> Self:
        """`rows` must lie among `nodes`. Past `max_edges`, the edges into the first nodes are kept."""
        positions = np.full(self.node_count, -1)
        positions[nodes] = np.arange(len(nodes))
        edges = self._edges_by_target.members(nodes)
        edges = edges[positions[self._edges[0].take(edges)] >= 0][:max_edges]
        kept: dict[Axis, Ints] = {"node": nodes, "edge": np.sort(edges), "row": rows}
        ids = {} if self.batch is None else {"batch": rows.searchsorted(self._ids["batch"][nodes])}
        for name, own in self._ids.items():
            if FIELDS[name].ids_of == "node":
                ids[name] = positions[own.take(kept[FIELDS[name].axis], -1)]
        return self._select(kept, ids)

    def _select(self, kept: Mapping[Axis, Ints], ids: Mapping[str, Ints]) -> Self:
        """With these id fields, and the `kept` entries of every other field."""
        arrays = self.arrays()
        for name, array in arrays.items():
            if name in ids:
                arrays[name] = self._from_numpy(ids[name])
            elif FIELDS[name].axis in kept:
                arrays[name] = self._gather(array, kept[FIELDS[name].axis])
        return type(self)(**arrays)

    @cached_property
    def _ids(self) -> dict[str, Ints]:
        return {name: self._to_numpy(array) for name, array in self.arrays().items() if FIELDS[name].ids_of}

    @property
    def _edges(self) -> Ints:
        return self._ids.get("edge_index", np.empty((2, 0), np.int64))

    @property
    def _row_nodes(self) -> Ints | None:
        """The node or the two nodes of each row, [1 or 2, rows], where rows are given by ids."""
        for name, ids in self._ids.items():
            if FIELDS[name].axis == "row":
                return np.atleast_2d(ids)
        return None

    @cached_property
    def _nodes_by_graph(self) -> Groups:
        return Groups(self._ids["batch"], self.rows)

    @cached_property
    def _edges_by_graph(self) -> Groups:
        return Groups(self._ids["batch"][self._edges[0]], self.rows)

    @cached_property
    def _edges_by_target(self) -> Groups:
        return Groups(self._edges[1], self.node_count)

    # All that differs between numpy arrays and tensors. `Graph` has the same four for tensors.

    @staticmethod
    def _concatenate(arrays: list[Array], dimension: int) -> Array:
        return cast(Array, np.concatenate(arrays, dimension))

    def _gather(self, array: Array, positions: Ints) -> Array:
        return cast(Array, array.take(positions, 0))

    def _to_numpy(self, ids: Array | Ints) -> Ints:
        return ids

    def _from_numpy(self, ids: Ints) -> Array:
        return cast(Array, ids)


FIELDS: dict[str, Layout] = {each.name: get_args(each.type)[1] for each in fields(BaseGraph)}
EDGE_FIELDS = [name for name, layout in FIELDS.items() if layout.axis == "edge" and not layout.ids_of]
