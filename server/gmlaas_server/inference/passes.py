"""Forward passes of one network, which small concurrent queries share."""

import asyncio
from collections.abc import Iterator

from gmlaas_server.coalesce import Coalescer
from gmlaas_server.inference.predictor import Predictor
from gmlaas_shared.query import Floats, Query

# A pass of this size takes about a millisecond. Up to it, queries share a pass on the event loop;
# past it a thread keeps the loop free for other clients.
BATCH_SIZE = 512
SHARED_SIZE = 8 * BATCH_SIZE  # of the queries in one scoring or pass
SHARED_VALUES = 2**19  # a pass copies their features, which should stay in the cache


class Passes:
    def __init__(self, predictor: Predictor) -> None:
        self.predictor = predictor
        self._pass_size = min(SHARED_SIZE, SHARED_VALUES // predictor.network.spec.features)
        self._graphs, self._hosted_pairs = Coalescer(self._run_together), Coalescer(self._run_together)
        self._ahead = Coalescer(self._run_apart)

    def shared(self, query: Query) -> asyncio.Future[Floats]:
        """The logits, from one pass with the other queries that are waiting."""
        return (self._hosted_pairs if query.x is None else self._graphs).submit(query)

    def soon(self, query: Query) -> asyncio.Future[Floats]:
        """The logits, from a pass of its own that starts when the caller next waits."""
        return self._ahead.submit(query)

    async def _run_apart(self, queries: list[Query]) -> list[Floats]:
        return [self.predictor.logits(query) for query in queries]

    async def _run_together(self, queries: list[Query]) -> list[Floats]:
        results: list[Floats] = []
        for group in groups(queries, self._pass_size):
            if results:
                await asyncio.sleep(0)  # for health checks, and requests that are still arriving
            logits, start = self.predictor.logits(Query.join(group)), 0
            for query in group:
                results.append(logits[start : (start := start + query.rows)])
        return results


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
