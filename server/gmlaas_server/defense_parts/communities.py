"""The communities of a hosted graph."""

import networkx
import numpy as np

from gmlaas_shared.datasets import Dataset
from gmlaas_shared.query import Ints


def communities(data: Dataset) -> Ints:
    """Each node's Louvain community, numbered from the largest down."""
    graph = networkx.empty_graph(len(data.x))
    graph.add_edges_from(data.edge_index.T.tolist())
    found, labels = networkx.community.louvain_communities(graph, seed=0), np.empty(len(data.x), np.int64)
    for label, members in enumerate(sorted(found, key=len, reverse=True)):
        labels[list(members)] = label
    return labels
