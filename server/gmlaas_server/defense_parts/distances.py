"""How far each node of a request is from the targets, whose answers it may change."""

import numpy as np

from gmlaas_shared.query import Ints, Query


def hops_to_targets(query: Query, hops: int) -> Ints:
    """For each node, the edges that its messages cross to reach a target; `hops` + 1 if that is more."""
    assert query.targets is not None
    distances, (source, target) = np.full(query.node_count, hops + 1), query.edges
    distances[query.targets] = 0
    for hop in range(1, hops + 1):
        senders = source[distances[target] == hop - 1]
        distances[senders] = np.minimum(distances[senders], hop)
    return distances
