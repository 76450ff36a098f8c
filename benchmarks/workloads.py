"""What the servers are asked: real neighbourhoods of the victim's graph, and ids on it."""

from collections import deque

import numpy as np
import torch
from torch_geometric.utils import subgraph

from gmlaas_shared.datasets import Dataset
from gmlaas_shared.query import Query

QUERIES = 32  # different ones in each workload, sent in turn


def workloads(data: Dataset) -> dict[str, list[Query]]:
    random = np.random.default_rng(0)
    centres = random.permutation(len(data.x)).tolist()
    return {
        "12-node subgraphs": _neighbourhoods(data, centres, 12),
        "250-node subgraphs": _neighbourhoods(data, centres, 250),
        "12 node ids": [Query(nodes=random.integers(len(data.x), size=12)) for _ in range(QUERIES)],
    }


def _neighbourhoods(data: Dataset, centres: list[int], size: int) -> list[Query]:
    """The subgraphs induced by the `size` nodes nearest to each centre. Smaller components are passed by."""
    neighbours: list[list[int]] = [[] for _ in range(len(data.x))]
    for source, target in data.edge_index.T.tolist():
        neighbours[source].append(target)
    queries = []
    for centre in centres:
        reached, frontier = [centre], deque([centre])
        while frontier and len(reached) < size:
            new = [node for node in neighbours[frontier.popleft()] if node not in reached]
            reached += new
            frontier += new
        if len(reached) >= size:
            nodes = torch.tensor(reached[:size])
            edges, _ = subgraph(nodes, data.edge_index, relabel_nodes=True, num_nodes=len(data.x))
            queries.append(Query(x=data.x[nodes].numpy(), edge_index=edges.contiguous().numpy()))
        if len(queries) == QUERIES:
            return queries
    raise SystemExit(f"{data.name} has no {QUERIES} neighbourhoods of {size} nodes")
