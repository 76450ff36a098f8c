"""Which queries are small enough to share a forward pass, or a scoring."""

from collections.abc import Iterator

from gmlaas_shared.query import Query

# A pass of this size takes about a millisecond. Up to it, queries share a pass on the event loop;
# past it a thread keeps the loop free for other clients.
BATCH_SIZE = 512
SHARED_SIZE = 8 * BATCH_SIZE  # of the queries in one scoring or pass


def size_of(query: Query) -> int:
    """Work, in nodes. An edge or a pair moves one hidden vector, a small part of a node's projection."""
    edges = 0 if query.edge_index is None else query.edge_index.shape[1]
    return (0 if query.x is None else len(query.x)) + (edges + query.rows) // 16


def groups(queries: list[Query], limit: int) -> Iterator[list[Query]]:
    group: list[Query] = []
    total = 0
    for query in queries:
        if total + (size := size_of(query)) > limit and group:
            yield group
            group, total = [], 0
        group.append(query)
        total += size
    if group:
        yield group
