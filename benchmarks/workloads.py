"""What the servers are asked: real graphs, or neighbourhoods of the victim's graph and ids on it."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch_geometric.utils import subgraph

from gmlaas_shared.card import Task
from gmlaas_shared.datasets import Dataset
from gmlaas_shared.query import Query

MANY_CONNECTIONS = 32  # beside a single one


class Workload(NamedTuple):
    task: Task
    draw: Callable[[Dataset, int, int], list[Query]]  # given the size and the number of queries
    size: int

    def queries(self, data: Dataset, count: int = 32) -> list[Query]:
        """To be sent in turn."""
        return self.draw(data, self.size, count)


def task_of(query: Query) -> Task:
    return "link" if query.pairs is not None else "graph" if query.batch is not None else "node"


def _ids(data: Dataset, size: int, count: int) -> list[Query]:
    return [Query(nodes=ids) for ids in np.random.default_rng(0).integers(len(data.x), size=(count, size))]


def _pairs(data: Dataset, size: int, count: int) -> list[Query]:
    assert data.pairs is not None
    return [Query(pairs=data.pairs[:, rows].contiguous().numpy()) for rows in _held_out(data, size, count)]


def _graphs(data: Dataset, size: int, count: int) -> list[Query]:
    return [data.graph.take(rows).query() for rows in _held_out(data, size, count)]


def _held_out(data: Dataset, size: int, count: int) -> torch.Tensor:
    return torch.tensor(np.random.default_rng(0).choice(data.test, (count, size)))


def _neighbourhoods(data: Dataset, size: int, count: int) -> list[Query]:
    """The subgraphs induced by the `size` nodes nearest to random ones. Smaller components are passed by."""
    neighbours: list[list[int]] = [[] for _ in range(len(data.x))]
    for source, target in data.edge_index.T.tolist():
        neighbours[source].append(target)
    queries = []
    for centre in np.random.default_rng(0).permutation(len(data.x)).tolist():
        reached, frontier = {centre: None}, deque([centre])
        while frontier and len(reached) < size:
            new = [node for node in neighbours[frontier.popleft()] if node not in reached]
            reached |= dict.fromkeys(new)
            frontier += new
        if len(reached) >= size:
            nodes = torch.tensor(list(reached)[:size])
            edges, _ = subgraph(nodes, data.edge_index, relabel_nodes=True, num_nodes=len(data.x))
            queries.append(Query(x=data.x[nodes].numpy(), edge_index=edges.contiguous().numpy()))
        if len(queries) == count:
            return queries
    raise SystemExit(f"{data.name} has no {count} neighbourhoods of {size} nodes")


SMALL, LARGE, HUGE = "12-node subgraphs", "250-node subgraphs", "2,500-node subgraphs"
IDS, PAIRS = "12 node ids", "64 node pairs"
GRAPH, GRAPHS, MANY_GRAPHS = "1 graph", "16 graphs", "160 graphs"
WORKLOADS = {
    SMALL: Workload("node", _neighbourhoods, 12),
    LARGE: Workload("node", _neighbourhoods, 250),
    HUGE: Workload("node", _neighbourhoods, 2500),
    IDS: Workload("node", _ids, 12),
    PAIRS: Workload("link", _pairs, 64),
    GRAPH: Workload("graph", _graphs, 1),
    GRAPHS: Workload("graph", _graphs, 16),
    MANY_GRAPHS: Workload("graph", _graphs, 160),
}
