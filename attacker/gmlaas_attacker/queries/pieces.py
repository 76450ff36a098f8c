"""One large graph as many small ones of equal size, so that node and link models can be asked alike."""

from dataclasses import replace

import torch
from scipy.sparse.csgraph import depth_first_order
from torch import Tensor
from torch_geometric.utils import to_scipy_sparse_matrix

from gmlaas_shared.card import Card, Task
from gmlaas_shared.graphs.tensors import Graph

NODES = 10  # in a piece, which costs as many queries


def cut(graph: Graph, size: int) -> tuple[Graph, Tensor]:
    """Pieces of `size` nodes that follow each other on a depth-first walk, and each one's first node."""
    nodes = graph.node_count
    # One more node, joined to all, takes the walk through every component.
    spokes = torch.stack([torch.full([nodes], nodes), torch.arange(nodes)])
    matrix = to_scipy_sparse_matrix(torch.cat([graph.edge_index, spokes], 1), num_nodes=nodes + 1)
    order = torch.tensor(depth_first_order(matrix, nodes, return_predecessors=False)[1:]).long()
    order = order[: nodes - nodes % size]
    return separated(graph.subgraph(order), torch.arange(len(order)) // size), order[::size]


def separated(graph: Graph, batch: Tensor) -> Graph:
    """As the graphs that `batch` numbers, without the edges between them."""
    source, target = batch[graph.edge_index]
    return replace(graph.keep_edges(source == target), batch=batch)


def with_rows(graphs: Graph, task: Task) -> Graph:
    """With a row for each graph or for each node. For a link model, nodes pair in turn with the next one,
    which is often a neighbour, and with the one across the piece, which seldom is."""
    if task == "graph":
        return graphs
    if task == "node":
        return replace(graphs, batch=None)
    ids, size = torch.arange(len(graphs.x)), int(graphs.sizes[0])
    partners = graphs.owners * size + (ids + torch.where(ids % 2 == 0, 1, size // 2)) % size
    return replace(graphs, pairs=torch.stack([ids, partners]), batch=None)


def with_some_rows(pieces: Graph, count: int, card: Card) -> Graph:
    """`count` pieces of any sizes as one graph with `count` rows, for a node or link model.

    A row is a piece's first node, or that and a node of the same or an adjacent piece. Where every node
    sent is paid for, the rows are the first `count` nodes, and the others are left out.
    """
    firsts, graph = pieces.sizes.cumsum(0) - pieces.sizes, replace(pieces, batch=None)
    if card.task == "link":
        others = (torch.arange(count) ^ torch.randint(2, [count])).clamp(max=count - 1)
        partners = firsts[others] + (torch.rand(count) * pieces.sizes[others]).long()
        return replace(graph, pairs=torch.stack([firsts, partners]))
    if card.limits.targets:
        return replace(graph, targets=firsts)
    return replace(graph.subgraph(torch.arange(count)), targets=torch.arange(count))
