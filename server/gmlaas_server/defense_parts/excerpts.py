"""One row of a query as a small query of its own, whose first answer is that row's."""

from collections.abc import Iterator

from gmlaas_shared.query import Ints, Query

# Past these, an excerpt is cut short and its answer only approximates the row's.
MAX_VALUES = 24_000
MAX_EDGES = 4_000


def excerpts(query: Query, rows: Ints, hops: int) -> Iterator[Query]:
    """For each row its id, its graph, or the nodes within `hops` of its node or pair, nearest first."""
    limit = None if query.x is None else max(2, MAX_VALUES // query.x.shape[1])
    for row in rows:
        yield query.neighbourhood(row, hops, limit, MAX_EDGES)
