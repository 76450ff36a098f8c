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
ENTRY_BYTES = 128  # more, for each tensor beyond the usual three


def split_to_limits(query: Query, limits: Limits) -> Iterator[tuple[Ints, Query]]:
    """Requests that together ask `query`, each with the rows of the answer that it covers."""
    rows = np.arange(query.rows)
    size = HEADER_BYTES + sum(array.nbytes for array in query.arrays().values())
    size += ENTRY_BYTES * (len(query.edge_fields()) + (query.targets is not None))
    if (
        len(rows) <= limits.max_rows
        and query.node_count <= limits.max_nodes
        and query.edge_count <= limits.max_edges
        and size <= limits.max_body_bytes
    ):
        yield rows, query
        return
    for part, half in _halves(query, too_many_rows=len(rows) > limits.max_rows):
        if len(part):
            yield from ((part[within], piece) for within, piece in split_to_limits(half, limits))


def join_answers(parts: Sequence[tuple[Ints, Answer]]) -> Answer:
    """The answer to a query, from those to its requests and the rows that each covers."""
    rows, answers = zip(*parts, strict=True)
    if len(answers) == 1:
        return parts[0][1]
    order, probs = np.concatenate(rows).argsort(), [a.probs for a in answers if a.probs is not None]
    labels = np.concatenate([answer.labels for answer in answers])
    answered = np.concatenate([answered_rows(answer) for answer in answers])
    return marked(Answer(labels[order], np.concatenate(probs)[order] if probs else None), answered[order])


def _halves(query: Query, too_many_rows: bool) -> list[tuple[Ints, Query]]:
    groups = node_groups(query)
    # Half of the pairs or targets take the whole graph along, which helps only against the limit on rows.
    connected_targets = query.targets is not None and len(np.unique(groups[query.targets])) == 1
    by_rows = query.x is None or (too_many_rows and (query.pairs is not None or connected_targets))
    if by_rows and query.rows > 1:
        return [(rows, query.take(rows)) for rows in np.array_split(np.arange(query.rows), 2)]
    if not groups.any():
        raise TooLarge(f"a connected query of {len(groups)} nodes does not fit the server's limits")
    first = groups <= groups.max() // 2
    return [part_of(query, first), part_of(query, ~first)]


def node_groups(query: Query) -> Ints:
    """A group number per node. Nodes joined by an edge, a pair or a graph share one."""
    if query.batch is not None:
        return query.batch
    nodes = query.node_count
    links = query.edges if query.pairs is None else np.hstack([query.edges, query.pairs])
    if not nodes:
        return np.empty(0, np.int64)
    groups: Ints = connected_components(coo_array((np.ones(links.shape[1]), links), (nodes, nodes)), False)[1]
    return groups


def part_of(query: Query, keep: np.ndarray) -> tuple[Ints, Query]:
    """The rows that whole groups of nodes cover, and the query for those alone."""
    nodes = np.flatnonzero(keep)
    return query.rows_among(nodes), query.subgraph(nodes)
