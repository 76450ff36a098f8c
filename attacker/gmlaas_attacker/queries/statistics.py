"""What an attacker might learn of a dataset without holding any of it."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra
from torch import Tensor
from torch_geometric.utils import to_scipy_sparse_matrix

from gmlaas_attacker.queries.pool import Pool
from gmlaas_shared.graphs.tensors import Graph
from gmlaas_shared.query import Ints

SHAPES = 400  # real graphs or neighbourhoods whose degrees are known
TRIAL_GRAPHS = 40  # the first of those, on which made-up structures are tuned
QUANTILES = 32
LONGEST_CYCLE = 9
HIGH_DEGREE = 4  # in whole graphs, features are counted apart for each degree up to this


@dataclass(frozen=True)
class Statistics:
    """All that the attacker knows. Nothing in it says which features occur together."""

    frequencies: Tensor  # [degrees told apart, features]: how often each feature is not zero
    values: Tensor  # [QUANTILES, features]: its values then
    totals: Tensor  # [rows, 2]: how many of a row's features are not zero, and their sum
    similarity: float  # the mean cosine of neighbours' features
    depth: float  # the mean distance from a graph's first node
    degrees: list[Tensor]  # of the nodes of each of some graphs
    cycles: list[int]  # the shortest through each of some edges

    @staticmethod
    def of(pool: Pool, nodes: int) -> "Statistics":
        """On one large graph, structure is measured on neighbourhoods of at most `nodes` nodes."""
        x, chosen = pool.x, pool.sample(SHAPES)
        if pool.graph.batch is None:
            sample, kinds = neighbourhoods(pool, chosen, nodes), torch.ones(len(x), 1)
        else:
            sample = pool.graph.take(chosen)
            kinds = F.one_hot(degrees_of(pool.graph).clamp(max=HIGH_DEGREE)).float()
        present = (x != 0).float()
        ranked = x.where(x != 0, torch.inf).sort(0).values
        places = (torch.arange(QUANTILES)[:, None] + 0.5) / QUANTILES * present.sum(0)
        each = [sample.take(torch.tensor([number])) for number in range(sample.rows)]
        cycles = [
            cycle_length(graph.edge_index.numpy(), len(graph.x), int(torch.randint(edges, ())))
            for graph in each
            if (edges := graph.edge_index.shape[1])
        ]
        return Statistics(
            # One more row of each kind, an average one, covers degrees that never occur.
            frequencies=(kinds.T @ present + present.mean(0)) / (kinds.sum(0)[:, None] + 1),
            values=ranked.gather(0, places.long()).nan_to_num(posinf=0),
            totals=torch.stack([present.sum(1), x.sum(1)], 1),
            similarity=similarity(sample),
            depth=depth(sample.take(torch.arange(min(TRIAL_GRAPHS, sample.rows)))),
            degrees=[degrees_of(graph) for graph in each],
            cycles=[length for length in cycles if length] or [LONGEST_CYCLE],
        )


def neighbourhoods(pool: Pool, centres: Tensor, nodes: int) -> Graph:
    """Of each centre, the nearest `nodes` nodes within two hops.

    `Graph.neighbourhood` orders nodes and edges otherwise, so stored runs would not replay with it.
    """
    matrix, found = to_scipy_sparse_matrix(pool.edge_index, num_nodes=len(pool.x)).tocsr(), []
    for centre in centres.tolist():
        near = np.concatenate([[centre], first := matrix[[centre]].indices, matrix[first].indices])
        near = near[np.sort(np.unique(near, return_index=True)[1])[:nodes]]
        edges = torch.tensor(np.stack(matrix[near][:, near].nonzero())).long()
        found.append(Graph(pool.x[near], edges, batch=torch.zeros(len(near), dtype=torch.long)))
    return Graph.join(found)


def cycle_length(edges: Ints, nodes: int, edge: int) -> int:
    """Of the shortest cycle through this edge, or 0 if there is no short one."""
    u, v = edges[:, edge]
    others = edges[:, ~np.isin(edges, (u, v)).all(0)]
    matrix = csr_array((np.ones(others.shape[1]), others), (nodes, nodes))
    hops = dijkstra(matrix, directed=False, indices=u, limit=LONGEST_CYCLE - 1)[v]
    return int(hops) + 1 if np.isfinite(hops) else 0


def similarity(graphs: Graph) -> float:
    edges = graphs.edge_index[:, torch.randperm(graphs.edge_index.shape[1])[:2000]]
    return float(F.cosine_similarity(*graphs.x[edges]).mean().nan_to_num())


def degrees_of(graphs: Graph) -> Tensor:
    return graphs.edge_index[1].bincount(minlength=len(graphs.x))


def depth(graphs: Graph) -> float:
    hops, _ = spanning_trees(graphs)
    return float(hops[np.isfinite(hops)].mean())


def spanning_trees(graphs: Graph) -> tuple[NDArray[np.float64], Ints]:
    """Each node's distance from its graph's first, and the node before it on the way, else a negative id."""
    matrix = to_scipy_sparse_matrix(graphs.edge_index, num_nodes=len(graphs.x))
    roots = (graphs.sizes.cumsum(0) - graphs.sizes).numpy()
    hops, parents, _ = dijkstra(matrix, indices=roots, min_only=True, return_predecessors=True)
    return hops, parents
