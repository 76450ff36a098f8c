"""Drawing from a pool, and making new graphs from old ones once it has run out."""

from collections.abc import Callable
from dataclasses import replace

import torch
from scipy.sparse.csgraph import dijkstra
from torch_geometric.utils import to_scipy_sparse_matrix

from gmlaas_shared.graphs.tensors import Graph

SWAPPED = 0.1  # the share of nodes that take another's features


class GraphSampler:
    """Hands out each graph once, in random order, and from then on copies that `edit` has changed."""

    def __init__(self, graphs: Graph, edit: Callable[[Graph], Graph]) -> None:
        self._graphs, self._edit = graphs, edit
        self._order, self._drawn = torch.randperm(graphs.rows), 0

    @property
    def left(self) -> int:
        return max(0, len(self._order) - self._drawn)

    def draw(self, count: int) -> Graph:
        rows = self._order[torch.arange(self._drawn, self._drawn + count) % len(self._order)]
        new, again = rows[: self.left], rows[self.left :]
        self._drawn += count
        drawn = [self._graphs.take(new)] if len(new) else []
        return Graph.join([*drawn, self._edit(self._graphs.take(again))] if len(again) else drawn)


def varied(graphs: Graph) -> Graph:
    return swapped(parts(graphs, least=0.75))


def shuffled(graphs: Graph, columns: int) -> Graph:
    """The columns in order of use, and in each graph the first `columns` of those in a random order."""
    x = graphs.x[:, graphs.x.abs().sum(0).argsort(descending=True, stable=True)]
    orders = torch.rand(graphs.rows, min(columns, x.shape[1])).argsort(1)
    x[:, :columns] = x.gather(1, orders[graphs.owners])
    return replace(graphs, x=x)


def swapped(graphs: Graph) -> Graph:
    """A few nodes take the features of a node chosen at random."""
    nodes = len(graphs.x)
    donors = torch.where(torch.rand(nodes) < SWAPPED, torch.randint(nodes, [nodes]), torch.arange(nodes))
    return replace(graphs, x=graphs.x[donors])


def parts(graphs: Graph, least: float, most: float = 1.0) -> Graph:
    """Of each graph, the nodes nearest to a random one: a share of them between `least` and `most`."""
    nodes, sizes, batch = len(graphs.x), graphs.sizes, graphs.owners
    starts = sizes.cumsum(0) - sizes
    roots = starts + (torch.rand(len(sizes)) * sizes).long()
    matrix = to_scipy_sparse_matrix(graphs.edge_index, num_nodes=nodes)
    hops = torch.tensor(dijkstra(matrix, indices=roots.numpy(), unweighted=True, min_only=True))
    places = (batch * (nodes + 1) + hops.clamp(max=nodes) + torch.rand(nodes)).argsort().argsort()
    kept = (sizes * torch.empty(len(sizes)).uniform_(least, most)).round().clamp(min=1)
    return graphs.subgraph((places - starts[batch] < kept[batch]).nonzero().flatten())
