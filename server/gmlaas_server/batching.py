"""Batching without a timer: whatever arrives while one batch runs forms the next."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from gmlaas_shared.card import Card
from gmlaas_shared.graphs.base import FIELDS
from gmlaas_shared.query import Floats, Query

FULL = 64  # items, past which waiting for more gains nothing
# A pass of this size takes about a millisecond. Up to it, queries share a pass on the event loop;
# past it a thread keeps the loop free for other clients.
BATCH_SIZE = 512
SHARED_SIZE = 8 * BATCH_SIZE  # of the queries in one scoring or pass
SHARED_VALUES = 2**19  # a shared pass copies its queries' features, which should stay in the cache


class Coalescer[Item, Result]:
    def __init__(self, run: Callable[[list[Item]], Awaitable[Sequence[Result]]], patience: int = 0) -> None:
        """A first batch gathers until `patience` turns of the loop, microseconds each, bring no more."""
        self._run, self._patience = run, patience
        self._waiting: list[tuple[Item, asyncio.Future[Result]]] = []
        self._leading = False
        self._task: asyncio.Task[None] | None = None

    def submit(self, item: Item) -> asyncio.Future[Result]:
        future = asyncio.get_running_loop().create_future()
        self._waiting.append((item, future))
        self._go_on()
        return future

    async def lead(self, item: Item) -> Result:
        """As `submit`, but with no batch running it starts at once, which saves two turns of the loop."""
        if self._busy():
            return await self.submit(item)
        self._leading = True
        try:
            return (await self._run([item]))[0]
        finally:
            self._leading = False
            self._go_on()

    def _busy(self) -> bool:
        return self._leading or not (self._task is None or self._task.done())

    def _go_on(self) -> None:
        if self._waiting and not self._busy():
            self._task = asyncio.create_task(self._drain())

    async def _drain(self) -> None:
        quiet = 0
        while quiet < self._patience and (before := len(self._waiting)) < FULL:
            await asyncio.sleep(0)
            quiet = quiet + 1 if len(self._waiting) == before else 0
        while self._waiting:
            batch, self._waiting = self._waiting, []
            try:
                results = await self._run([item for item, _ in batch])
            except Exception as error:
                for _, future in batch:
                    if not future.done():
                        future.set_exception(error)
            else:
                for (_, future), result in zip(batch, results, strict=True):
                    if not future.done():
                        future.set_result(result)


def size_of(query: Query) -> int:
    """Work, in nodes. An edge or a pair moves one hidden vector, a small part of a node's projection."""
    edges = 0 if query.edge_index is None else query.edge_index.shape[1]
    return (0 if query.x is None else len(query.x)) + (edges + query.rows) // 16


def shared_size(card: Card) -> int:
    return min(SHARED_SIZE, SHARED_VALUES // card.features)


def joined(queries: list[Query]) -> Query:
    """One query with the rows of all these, of which only some may name targets or bring edges."""
    if len(queries) == 1:
        return queries[0]
    if any(query.targets is not None for query in queries):
        queries = [_with_targets(query) for query in queries]
    return Query.join([_without_empty_edges(query) for query in queries])


def split_rows(logits: Floats, queries: list[Query]) -> Iterator[Floats]:
    """Each query's part of the logits of `joined(queries)`."""
    start = 0
    for query in queries:
        yield logits[start : (start := start + query.rows)]


def _with_targets(query: Query) -> Query:
    return replace(query, targets=np.arange(query.node_count)) if query.targets is None else query


def _without_empty_edges(query: Query) -> Query:
    """An empty list has any shape, so it cannot be joined to others."""
    if query.edge_count or not query.edge_fields():
        return query
    return Query(**{name: array for name, array in query.arrays().items() if FIELDS[name].axis != "edge"})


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
