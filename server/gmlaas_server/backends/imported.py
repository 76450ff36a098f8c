"""The backend that runs an owner's own module, which may be slow, fail, or mix the graphs of a pass."""

import asyncio
import time
from functools import partial
from itertools import groupby
from typing import Literal, NamedTuple
from weakref import WeakValueDictionary

from gmlaas_server.backends.base import Backend
from gmlaas_server.batching import BATCH_SIZE, Coalescer, groups, joined, shared_size, size_of, split_rows
from gmlaas_server.inference.predictor import Predictor
from gmlaas_server.metering.admission import Threads
from gmlaas_shared.card import Card
from gmlaas_shared.errors import Refusal
from gmlaas_shared.models.imported.network import ImportedNetwork
from gmlaas_shared.query import Floats, Query

Sharing = Literal["none", "within a key", "across keys"]

QUICK_SECONDS = 0.004  # for which one request's pass may hold up the loop
SHARED_PASSES = 8  # a shared one may take as long as so many of those


class Waiting(NamedTuple):
    query: Query
    alone: bool


class QuickSize:
    """The largest query that may run on the loop, going by the passes so far. At first there is none."""

    def __init__(self) -> None:
        self.limit = 0.0

    def admits(self, query: Query) -> bool:
        return size_of(query) + 1 <= self.limit

    def learn(self, query: Query, seconds: float, *, on_loop: bool) -> None:
        in_proportion = min(BATCH_SIZE, (size_of(query) + 1) * QUICK_SECONDS / max(seconds, 1e-9))
        if seconds <= QUICK_SECONDS:
            self.limit = max(self.limit, in_proportion)
        elif on_loop:  # by half at most, as the machine may only have been busy
            self.limit = min(self.limit, max(in_proportion, self.limit / 2))


class ImportedBackend(Backend):
    """Passes that have proved quick run on the loop, and the rest in one thread, in which keys take turns.

    A network with a spare has an instance for each, so small requests never wait for a large one.
    """

    def __init__(self, card: Card, predictor: Predictor, sharing: Sharing) -> None:
        super().__init__(card)
        self.predictor, self.sharing, self.threads = predictor, sharing, Threads(1)
        self._quick = {by_id: QuickSize() for by_id in (False, True)}
        self._queues: WeakValueDictionary[tuple[str, bool], Coalescer[Waiting, Floats | Exception]]
        self._queues = WeakValueDictionary()
        self._ran_this_turn = False

    def open(self, secret: bytes) -> None:
        if isinstance(network := self.predictor.network, ImportedNetwork):
            network.add_spare(self.predictor.device)
        self.predictor.open(secret)

    def is_quick(self, query: Query) -> bool:
        if query.nodes is not None:  # these are only looked up
            return super().is_quick(query)
        return self._quick[query.x is None].admits(query)

    async def logits(self, query: Query, key_id: str, *, alone: bool) -> Floats:
        if query.nodes is not None:
            return await self.run(query, key_id, lambda: self.predictor.logits(query))
        # One pass in a turn of the loop skips the queue. More would let one key's burst stall the rest.
        if alone and not self._ran_this_turn and self.is_quick(query):
            self._ran_this_turn = True
            asyncio.get_running_loop().call_soon(setattr, self, "_ran_this_turn", False)
            return self._timed(query, on_loop=True)
        if size_of(query) > BATCH_SIZE:
            return await self.threads.run(key_id, partial(self._timed, query, on_loop=False))
        # Passes in the thread are never shared across keys, so that each key keeps its own turns there.
        owner = "" if self.sharing == "across keys" and not alone and self.is_quick(query) else key_id
        if (queue := self._queues.get((owner, query.x is None))) is None:
            queue = self._queues[owner, query.x is None] = Coalescer(partial(self._run_waiting, owner))
        outcome = await queue.submit(Waiting(query, alone or self.sharing == "none"))
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    async def _run_waiting(self, owner: str, waiting: list[Waiting]) -> list[Floats | Exception]:
        first, limit = waiting[0].query, shared_size(self.card)
        if self.is_quick(first):
            limit = min(limit, int(SHARED_PASSES * self._quick[first.x is None].limit))
        outcomes: list[Floats | Exception] = []
        for alone, run in groupby(waiting, lambda each: each.alone):
            queries = [each.query for each in run]
            for group in [[query] for query in queries] if alone else groups(queries, limit):
                if outcomes:
                    await asyncio.sleep(0)  # for other keys, and for health checks
                outcomes += await self._run_group(owner, group)
        return outcomes

    async def _run_group(self, owner: str, group: list[Query]) -> list[Floats | Exception]:
        """If a shared pass fails, each query runs alone, so that only the one at fault is refused."""
        on_loop = all(map(self.is_quick, group))
        work = partial(self._timed, joined(group), on_loop=on_loop)
        try:
            return [*split_rows(work() if on_loop else await self.threads.run(owner, work), group)]
        except Refusal as refusal:
            if len(group) == 1:
                return [refusal]
        outcomes = []
        for query in group:
            await asyncio.sleep(0)
            outcomes += await self._run_group(owner, [query])
        return outcomes

    def _timed(self, query: Query, *, on_loop: bool) -> Floats:
        start = time.perf_counter()
        logits = self.predictor.logits(query)
        self._quick[query.x is None].learn(query, time.perf_counter() - start, on_loop=on_loop)
        return logits


class ImportedReplacement(Backend):
    """A defense's model, made from an imported one. It has no spare, so it runs in the victim's thread."""

    def __init__(self, victim: Backend, predictor: Predictor) -> None:
        super().__init__(victim.card)
        self.predictor, self.threads = predictor, victim.threads

    def open(self, secret: bytes) -> None:
        self.predictor.open(secret)

    def is_quick(self, query: Query) -> bool:
        return query.nodes is not None and super().is_quick(query)

    async def logits(self, query: Query, key_id: str, *, alone: bool) -> Floats:
        return await self.run(query, key_id, lambda: self.predictor.logits(query))
