"""The groups of a request's nodes that are judged together."""

import numpy as np

from gmlaas_server.defense_parts.distances import hops_to_targets
from gmlaas_server.defenses.guard.parts import Array
from gmlaas_server.defenses.guard.prints import secret_words
from gmlaas_server.evidence import MAX_ITEMS
from gmlaas_shared.query import Floats, Query


def paid_part(query: Query) -> Query:
    """The distinct targets. An edge from another node must not make one count for less."""
    assert query.x is not None
    if query.targets is None:
        return query
    chosen = np.unique(query.targets)
    is_target = np.zeros(len(query.x), bool)
    is_target[chosen] = True
    return _nodes(query.x[chosen], _joined(query, is_target[query.edges[0]])[chosen])


def unpaid_parts(query: Query, hops: int) -> list[tuple[Query, bool]]:
    """The targets' neighbours, the rest of their receptive field, and all other nodes, where there are any.

    Each comes with whether it is within that field.
    """
    assert query.x is not None
    if query.targets is None:
        return []
    distances = hops_to_targets(query, hops)
    within = distances <= hops
    groups = [(distances == 1, True), ((distances > 1) & within, True), (~within, False)]
    return [(_nodes(query.x[mask], mask[mask]), in_field) for mask, in_field in groups if mask.any()]


def sample(query: Query, secret: bytes) -> Query:
    """Of many nodes, those at secret positions."""
    assert query.x is not None
    nodes = len(query.x)
    if query.batch is not None or nodes <= (count := min(48 + nodes // 16, MAX_ITEMS)):
        return query
    chosen = secret_words(secret + b"sample", 1 << nodes.bit_length())[:nodes].argpartition(count)[:count]
    return _nodes(query.x[chosen], _joined(query)[chosen])


def _joined(query: Query, counted: Array | bool = True) -> Array:
    """Which nodes have a neighbour, by the `counted` edges."""
    joined, (source, target) = np.zeros(query.node_count, bool), query.edges
    joined[target[(source != target) & counted]] = True
    return joined


def _nodes(x: Floats, joined: Array) -> Query:
    """These rows, in which each that had a neighbour is joined to another."""
    ends = np.flatnonzero(joined)
    return Query(x, np.array([(ends + 1) % len(x), ends]))
