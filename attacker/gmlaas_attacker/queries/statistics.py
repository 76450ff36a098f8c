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

from gmlaas_attacker.queries.columns import mirrored
from gmlaas_attacker.queries.marginals import Marginals
from gmlaas_attacker.queries.pool import Pool
from gmlaas_shared.graphs.tensors import Graph
from gmlaas_shared.query import Ints

SHAPES = 400  # real graphs or neighbourhoods whose degrees are known
TRIAL_GRAPHS = 40  # the first of those, on which made-up structures are tuned
QUANTILES = 32
LONGEST_CYCLE = 9
HIGH_DEGREE = 4  # in whole graphs, features are counted apart for each degree up to this
NODE_GROUPS = 2 * (HIGH_DEGREE + 1)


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
    apart: Tensor  # a mask of the columns that are known by `columns`, not by frequencies, values and totals
    columns: Marginals  # for each of `structure_groups`
    edge_fields: dict[str, Marginals]  # likewise
    symmetric: bool  # whether both directions of an edge have the same fields

    @staticmethod
    def of(pool: Pool, nodes: int, apart: Tensor | None = None) -> "Statistics":
        """On one large graph, structure is measured on neighbourhoods of at most `nodes` nodes."""
        apart = torch.zeros(pool.x.shape[1], dtype=torch.bool) if apart is None else apart
        x, chosen = pool.x.masked_fill(apart, 0), pool.sample(SHAPES)
        node_groups, edge_groups = structure_groups(pool.graph, pool.graph.batch is not None)
        fields, both_ways = pool.graph.edge_fields(), mirrored(pool.graph).edge_fields()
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
            apart=apart,
            columns=Marginals.of(pool.x[:, apart], node_groups, NODE_GROUPS),
            edge_fields={
                name: Marginals.of(torch.column_stack([field]), edge_groups, 2)
                for name, field in fields.items()
            },
            symmetric=all(field.equal(both_ways[name]) for name, field in fields.items()),
        )


def structure_groups(graphs: Graph, whole: bool) -> tuple[Tensor, Tensor]:
    """A group for each node and for each edge: in `whole` graphs by degree and cycles, else the same."""
    nodes, edges = torch.zeros(graphs.node_count).long(), torch.zeros(graphs.edge_count).long()
    if whole:
        edges = on_cycles(graphs).long()
        nodes[graphs.edge_index[1, edges > 0]] = 1
        nodes += 2 * degrees_of(graphs).clamp(max=HIGH_DEGREE)
    return nodes, edges


def on_cycles(graphs: Graph) -> Tensor:
    """A mask of edges. One of a spanning tree is on a cycle if another edge leaves the subtree below it."""
    (hops, parents), (source, target) = spanning_trees(graphs), graphs.edge_index.numpy()
    down, up = parents[target] == source, parents[source] == target
    # Each edge outside the tree marks its two ends, and the marks cancel in a subtree that holds both.
    marks, others = np.zeros(graphs.node_count, np.int64), ~(down | up) & (source < target)
    numbers = np.random.default_rng(0).integers(2**62, size=others.sum())
    np.bitwise_xor.at(marks, np.concatenate([source[others], target[others]]), np.tile(numbers, 2))
    for level in np.unique(hops[parents >= 0])[::-1]:
        nodes = np.flatnonzero(hops == level)
        np.bitwise_xor.at(marks, parents[nodes], marks[nodes])
    in_tree, reached = down | up, np.isfinite(hops[source])
    return torch.tensor(np.where(in_tree, marks[np.where(down, target, source)] != 0, reached))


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
