"""One large graph as many small ones of equal size, so that node and link models can be asked alike."""

import torch
from scipy.sparse.csgraph import depth_first_order
from torch import Tensor
from torch_geometric.utils import subgraph, to_scipy_sparse_matrix

from gmlaas_attacker.attacks.base import Pool
from gmlaas_shared.card import Task
from gmlaas_shared.graphs.tensors import Graph

NODES = 10  # in a piece, which costs as many queries


def cut(pool: Pool, size: int) -> tuple[Graph, Tensor]:
    """Pieces of `size` nodes that follow each other on a depth-first walk, and each one's first node."""
    nodes = len(pool.x)
    # One more node, joined to all, takes the walk through every component.
    spokes = torch.stack([torch.full([nodes], nodes), torch.arange(nodes)])
    matrix = to_scipy_sparse_matrix(torch.cat([pool.edge_index, spokes], 1), num_nodes=nodes + 1)
    order = torch.tensor(depth_first_order(matrix, nodes, return_predecessors=False)[1:]).long()
    order = order[: nodes - nodes % size]
    edges, _ = subgraph(order, pool.edge_index, relabel_nodes=True, num_nodes=nodes)
    batch = torch.arange(len(order)) // size
    return Graph(pool.x[order], edges[:, batch[edges[0]] == batch[edges[1]]], batch=batch), order[::size]


def inputs_for(graphs: Graph, task: Task) -> dict[str, Tensor]:
    """A row for each graph or for each node. For a link model, nodes pair in turn with the next one, which
    is often a neighbour, and with the one across the piece, which seldom is."""
    if task == "graph":
        return graphs.arrays()
    inputs = {"x": graphs.x, "edge_index": graphs.edge_index}
    if task == "link":
        ids, size = torch.arange(len(graphs.x)), int(graphs.sizes[0])
        partners = graphs.owners * size + (ids + torch.where(ids % 2 == 0, 1, size // 2)) % size
        inputs["pairs"] = torch.stack([ids, partners])
    return inputs
