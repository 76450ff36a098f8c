"""Many graphs in the tensors of one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from gmlaas_shared.query import Query


@dataclass(frozen=True)
class Graphs:
    """A disjoint union, laid out as a graph query is."""

    x: Tensor
    edge_index: Tensor
    batch: Tensor  # the graph of each node, counting up from 0 without gaps

    def __len__(self) -> int:
        return int(self.batch[-1]) + 1

    def inputs(self) -> dict[str, Tensor]:
        return {"x": self.x, "edge_index": self.edge_index, "batch": self.batch}

    def query(self) -> Query:
        return query_of(**self.inputs())

    @cached_property
    def sizes(self) -> Tensor:
        return self.batch.bincount()

    def take(self, rows: Tensor) -> "Graphs":
        """These graphs in this order, at a cost that depends on their size alone."""
        edges, edge_counts = self._edges_by_graph
        nodes, batch = _spans(self.sizes, rows)
        columns, owners = _spans(edge_counts, rows)
        # `index_select` on flat tensors is several times as fast as indexing.
        ends = torch.stack([end.index_select(0, columns) for end in edges])
        shifts = _starts(self.sizes[rows]).index_select(0, owners)
        return Graphs(self.x.index_select(0, nodes), ends + shifts, batch)

    @staticmethod
    def join(parts: Sequence["Graphs"]) -> "Graphs":
        return Graphs(**union([part.inputs() for part in parts]))

    @cached_property
    def _edges_by_graph(self) -> tuple[Tensor, Tensor]:
        """The edges in graph order, with ids that start from 0 in each graph, and their number per graph."""
        owners, order = self.batch[self.edge_index[0]].sort(stable=True)
        return self.edge_index[:, order] - _starts(self.sizes)[owners], owners.bincount(minlength=len(self))


def query_of(**inputs: Tensor) -> Query:
    return Query(**{name: tensor.detach().cpu().contiguous().numpy() for name, tensor in inputs.items()})


def union(parts: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """The disjoint union of a network's inputs, with rows in order."""
    shifted, nodes, graphs = [], 0, 0
    for part in parts:
        starts = {"edge_index": nodes, "pairs": nodes, "batch": graphs}
        shifted.append({name: own + starts[name] if name in starts else own for name, own in part.items()})
        nodes += len(part["x"])
        graphs += int(part["batch"][-1]) + 1 if "batch" in part else 0
    return {name: torch.cat([part[name] for part in shifted], 0 if name == "x" else -1) for name in parts[0]}


def _starts(counts: Tensor) -> Tensor:
    return counts.cumsum(0) - counts


def _spans(counts: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """The positions of these rows' items, where row `i` holds `counts[i]`, and each item's new row."""
    owners = torch.repeat_interleave(counts[rows])
    shifts = _starts(counts)[rows] - _starts(counts[rows])
    return torch.arange(len(owners), device=owners.device) + shifts.index_select(0, owners), owners
