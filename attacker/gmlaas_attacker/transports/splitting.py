"""Splitting a query into requests that fit a server's limits, without changing any answer."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from gmlaas_attacker.answers import answered_rows, marked
from gmlaas_shared.card import Limits
from gmlaas_shared.errors import TooLarge
from gmlaas_shared.query import Answer, Ints, Query

HEADER_BYTES = 512  # room for the JSON ahead of the tensors


def fit(query: Query, limits: Limits) -> Iterator[tuple[Ints, Query]]:
    """Requests that together ask `query`, each with the rows of the answer that it covers."""
    rows = np.arange(query.rows)
    size = HEADER_BYTES + sum(array.nbytes for array in query.arrays().values())
    nodes = 0 if query.x is None else len(query.x)
    if (
        len(rows) <= limits.max_rows
        and nodes <= limits.max_nodes
        and query.edges.shape[1] <= limits.max_edges
        and size <= limits.max_body_bytes
    ):
        yield rows, query
        return
    for part, half in _halves(query, too_many_rows=len(rows) > limits.max_rows):
        if len(part):
            yield from ((part[within], piece) for within, piece in fit(half, limits))


def merged(parts: Sequence[tuple[Ints, Answer]]) -> Answer:
    """The answer to a query, from those to its requests and the rows that each covers."""
    rows, answers = zip(*parts, strict=True)
    if len(answers) == 1:
        return parts[0][1]
    order, probs = np.concatenate(rows).argsort(), [a.probs for a in answers if a.probs is not None]
    labels = np.concatenate([answer.labels for answer in answers])
    answered = np.concatenate([answered_rows(answer) for answer in answers])
    return marked(Answer(labels[order], np.concatenate(probs)[order] if probs else None), answered[order])


def _halves(query: Query, too_many_rows: bool) -> list[tuple[Ints, Query]]:
    parts = np.array_split(np.arange(query.rows), 2)
    if query.rows > 1 and query.nodes is not None:
        return [(part, Query(nodes=query.nodes[part])) for part in parts]
    if query.rows > 1 and query.pairs is not None and (too_many_rows or query.x is None):
        return [(part, Query(query.x, query.edge_index, pairs=query.pairs[:, part])) for part in parts]
    groups = inseparable(query)
    if not groups.any():
        raise TooLarge(f"a connected query of {len(groups)} nodes does not fit the server's limits")
    first = groups <= groups.max() // 2
    return [induced(query, first), induced(query, ~first)]


def inseparable(query: Query) -> Ints:
    """A group number per node. Nodes joined by an edge, a pair or a graph share one."""
    if query.batch is not None:
        return query.batch
    nodes = 0 if query.x is None else len(query.x)
    links = query.edges if query.pairs is None else np.hstack([query.edges, query.pairs])
    if not nodes:
        return np.empty(0, np.int64)
    groups: Ints = connected_components(coo_array((np.ones(links.shape[1]), links), (nodes, nodes)), False)[1]
    return groups


def induced(query: Query, keep: np.ndarray) -> tuple[Ints, Query]:
    """The rows that whole groups of nodes cover, and the query for those alone."""
    assert query.x is not None
    renumber = np.cumsum(keep) - 1
    x, edges = query.x[keep], renumber[query.edges[:, keep[query.edges[0]]]]
    if query.pairs is not None:
        rows = np.flatnonzero(keep[query.pairs[0]])
        return rows, Query(x, edges, pairs=renumber[query.pairs[:, rows]])
    if query.batch is not None:
        rows, batch = np.unique(query.batch[keep], return_inverse=True)
        return rows, Query(x, edges, batch=batch)
    return np.flatnonzero(keep), Query(x, edges)
