"""A model being served, with its defenses: where and with whom each query is computed."""

import asyncio
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch

from gmlaas_server.admission import Threads
from gmlaas_server.coalesce import Coalescer
from gmlaas_server.defenses import Context
from gmlaas_server.defenses.storage import open_defense
from gmlaas_server.evidence import Evidence
from gmlaas_server.identity import model_identity
from gmlaas_server.ledger import Ledger
from gmlaas_server.predictor import Predictor
from gmlaas_shared.backbones.serving import lay_out_for_serving
from gmlaas_shared.datasets import stored_dataset
from gmlaas_shared.errors import GmlaasError
from gmlaas_shared.merging import merge
from gmlaas_shared.modelfile import load_model
from gmlaas_shared.query import Floats, Query

# A pass of this size takes about a millisecond. Up to it, queries share a pass on the event loop;
# past it a thread keeps the loop free for other clients.
BATCH_SIZE = 512
SHARED_SIZE = 8 * BATCH_SIZE  # of the queries in one scoring or pass
SHARED_VALUES = 2**19  # a pass copies their features, which should stay in the cache

Result = TypeVar("Result")
Records = Mapping[str, Sequence[bytes]]  # by defense


class HostedModel:
    def __init__(
        self, folder: Path, device: torch.device, defenses: Mapping[str, Mapping[str, Any]], name: str = ""
    ) -> None:
        victim = Predictor(load_model(folder).to(device), stored_dataset(folder).to(device))
        self.spec, self.feature_range = victim.network.spec, victim.data.feature_range
        self.hosted_nodes = 0 if self.spec.task == "graph" else len(victim.data.x)
        self.defenses = {name: open_defense(folder, name, given, victim) for name, given in defenses.items()}
        others = {name: other for name, defense in self.defenses.items() if (other := defense.replacement())}
        if len(others) > 1:
            raise GmlaasError(f"{' and '.join(others)} each replace the model, so only one of them can be on")
        self._predictor = next(iter(others.values()), victim)
        watches = {name: watch for name, defense in self.defenses.items() if (watch := defense.watch())}
        if len(watches) > 1:
            raise GmlaasError(f"{' and '.join(watches)} each flag keys, so only one of them can be on")
        self._watcher = next((self.defenses[name] for name in watches), None)
        # It may replace the logits. Filters that ran before it would be undone, which would show the flag.
        self._filters = sorted(self.defenses.items(), key=lambda each: each[0] not in watches)
        shelves = {name: shelf for name, defense in self.defenses.items() if (shelf := defense.shelf())}
        self.identity = model_identity(folder)
        self.ledger = Ledger(name, self.identity, next(iter(watches.values()), None), shelves)
        # Starting to score costs as much as ten small queries.
        self._scorings = Coalescer(self._run_scorings, patience=8)
        self._built_in = self._predictor.network.shares_batches
        self._threads = Threads(2 if self._built_in else 1)  # an owner's code need not be thread-safe
        self._plain = not others
        self._pass_size = min(SHARED_SIZE, SHARED_VALUES // self.spec.features)
        if self._built_in:
            lay_out_for_serving(self._predictor.network)
        self._graphs, self._hosted_pairs = Coalescer(self._run_batches), Coalescer(self._run_batches)
        self._ahead = Coalescer(self._run_apart)

    def open(self, secret: bytes) -> None:
        self.secret = secret
        self._predictor.open(secret)

    def is_quick(self, query: Query) -> bool:
        """Whether to work on it in the loop. What an imported model costs is unknown, ids apart."""
        return _size(query) <= BATCH_SIZE and (self._built_in or query.nodes is not None)

    async def evidence(self, query: Query, key_id: str, *, alone: bool) -> Evidence:
        if (watcher := self._watcher) is None:
            return Evidence()
        if alone or not self.is_quick(query):
            return await self._compute(query, key_id, lambda: watcher.evidence([query], self.secret)[0])
        return await self._scorings.submit(query)

    async def records(self, query: Query, key_id: str) -> Records:
        context, shelves = Context(0, self.secret, key_id), self.ledger.shelves
        return await self._compute(
            query, key_id, lambda: {name: self.defenses[name].records(query, context) for name in shelves}
        )

    def start(self, query: Query) -> asyncio.Future[Floats] | None:
        """Begin a small pass of the victim before its charge is back. Cancel it, or give it to `logits`."""
        if query.nodes is not None or not (self._plain and self.is_quick(query)):
            return None
        return self._ahead.submit(query)

    async def logits(
        self,
        query: Query,
        context: Context,
        recalled: Records | None = None,
        *,
        alone: bool,
        started: asyncio.Future[Floats] | None = None,
    ) -> Floats:
        """`alone` makes the result the same to the last bit every time; a shared pass may round otherwise."""

        def work() -> Floats:
            return self._filter(query, self._predictor.logits(query), context, recalled)

        if not self.is_quick(query):
            return await self._threads.run(context.key_id, work)
        if started is None and (alone or query.nodes is not None):
            return work()
        batches = self._hosted_pairs if query.x is None else self._graphs
        return self._filter(query, await (started or batches.submit(query)), context, recalled)

    async def _compute(self, query: Query, key_id: str, work: Callable[[], Result]) -> Result:
        return work() if self.is_quick(query) else await self._threads.run(key_id, work)

    def _filter(self, query: Query, logits: Floats, context: Context, recalled: Records | None) -> Floats:
        for name, defense in self._filters:
            own = replace(context, records=recalled[name]) if recalled and name in recalled else context
            logits = defense.filter(query, logits, own)
        return logits

    async def _run_scorings(self, queries: list[Query]) -> list[Evidence]:
        assert self._watcher is not None
        groups = _groups(queries, SHARED_SIZE)
        return [each for group in groups for each in self._watcher.evidence(group, self.secret)]

    async def _run_apart(self, queries: list[Query]) -> list[Floats]:
        return [self._predictor.logits(query) for query in queries]

    async def _run_batches(self, queries: list[Query]) -> list[Floats]:
        results: list[Floats] = []
        for group in _groups(queries, self._pass_size):
            if results:
                await asyncio.sleep(0)  # for health checks, and requests that are still arriving
            logits, start = self._predictor.logits(merge(group)), 0
            for query in group:
                results.append(logits[start : (start := start + query.rows)])
        return results


def _size(query: Query) -> int:
    """Work, in nodes. An edge or a pair moves one hidden vector, a small part of a node's projection."""
    edges = 0 if query.edge_index is None else query.edge_index.shape[1]
    return (0 if query.x is None else len(query.x)) + (edges + query.rows) // 16


def _groups(queries: list[Query], limit: int) -> Iterator[list[Query]]:
    group: list[Query] = []
    total = 0
    for query in queries:
        if total + (size := _size(query)) > limit and group:
            yield group
            group, total = [], 0
        group.append(query)
        total += size
    if group:
        yield group
