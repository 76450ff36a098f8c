"""A model being served, with its defenses: where and with whom each query is computed."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from scipy.special import softmax

from gmlaas_server.coalesce import Coalescer
from gmlaas_server.defense_parts.storage import open_defense
from gmlaas_server.defenses import Context
from gmlaas_server.evidence import Evidence
from gmlaas_server.inference.identity import model_identity
from gmlaas_server.inference.passes import BATCH_SIZE, SHARED_SIZE, Passes, groups, size_of
from gmlaas_server.inference.predictor import Predictor
from gmlaas_server.metering.admission import Threads
from gmlaas_server.metering.altered import altered_rows
from gmlaas_server.metering.tracking import Tracking
from gmlaas_shared.backbones.serving import lay_out_for_serving
from gmlaas_shared.card import Output
from gmlaas_shared.datasets import stored_dataset
from gmlaas_shared.errors import GmlaasError
from gmlaas_shared.models.folder import load_model
from gmlaas_shared.query import Answer, Floats, Query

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
        self._victim = Passes(victim)
        self._served = next((Passes(other) for other in others.values()), self._victim)
        self._predictors = [victim, *others.values()]
        self._alters = bool(others) or any(
            each.overrides("filter", "publish") for each in self.defenses.values()
        )
        watches = {name: watch for name, defense in self.defenses.items() if (watch := defense.watch())}
        if len(watches) > 1:
            raise GmlaasError(f"{' and '.join(watches)} each flag keys, so only one of them can be on")
        self._watcher = next((self.defenses[name] for name in watches), None)
        # It may replace the logits. Filters that ran before it would be undone, which would show the flag.
        self._filters = sorted(
            self.defenses.items(), key=lambda each: (each[0] not in watches, each[1].filters_last)
        )
        shelves = {name: shelf for name, defense in self.defenses.items() if (shelf := defense.shelf())}
        self.identity = model_identity(folder)
        assessors = {name: each.assess for name, each in self.defenses.items() if each.overrides("assess")}
        self.tracking = Tracking(
            name, self.identity.digest, next(iter(watches.values()), None), shelves, assessors
        )
        # Starting to score costs as much as ten small queries.
        self._scorings = Coalescer(self._run_scorings, patience=8)
        self._built_in = all(each.network.shares_batches for each in self._predictors)
        self._threads = Threads(2 if self._built_in else 1)  # an owner's code need not be thread-safe
        if self._built_in:
            for predictor in self._predictors:
                lay_out_for_serving(predictor.network)

    def open(self, secret: bytes) -> None:
        self.secret = secret
        for predictor in self._predictors:
            predictor.open(secret)

    def is_quick(self, query: Query) -> bool:
        """Whether to work on it in the loop. What an imported model costs is unknown, ids apart."""
        return size_of(query) <= BATCH_SIZE and (self._built_in or query.nodes is not None)

    async def evidence(self, query: Query, key_id: str, *, alone: bool) -> Evidence:
        if (watcher := self._watcher) is None:
            return Evidence()
        if alone or not self.is_quick(query):
            return await self._compute(query, key_id, lambda: watcher.evidence([query], self.secret)[0])
        return await self._scorings.submit(query)

    async def records(self, query: Query, key_id: str) -> Records:
        context, shelves = Context(0, self.secret, key_id), self.tracking.shelves
        return await self._compute(
            query, key_id, lambda: {name: self.defenses[name].records(query, context) for name in shelves}
        )

    def start(self, query: Query) -> asyncio.Future[Floats] | None:
        """Begin a small pass of the victim before its charge is back. Cancel it, or give it to `logits`."""
        if query.nodes is not None or self._served is not self._victim or not self.is_quick(query):
            return None
        return self._victim.soon(query)

    async def logits(
        self, query: Query, context: Context, *, alone: bool, started: asyncio.Future[Floats] | None = None
    ) -> Floats:
        """Of the victim, or of the model that replaces it, before any filter.

        `alone` makes the result the same to the last bit every time; a shared pass may round otherwise.
        """
        return await (started or self._pass(self._served, query, context.key_id, alone))

    async def answer(
        self,
        query: Query,
        logits: Floats,
        context: Context,
        recalled: Records,
        output: Output,
        *,
        alone: bool,
    ) -> tuple[Answer, int]:
        """What to serve for these `logits`, and in how many rows it differs from the victim's own answer."""
        if not self._alters:
            return _plain_answer(logits, output), 0
        replaced = self._served is not self._victim
        true_logits = await self._pass(self._victim, query, context.key_id, alone) if replaced else logits

        def work() -> tuple[Answer, int]:
            true = _plain_answer(true_logits, output)  # first, because a filter may work in place
            served = self._defended_answer(query, logits, context, recalled, output)
            return served, altered_rows(true, served)

        return await self._compute(query, context.key_id, work)

    async def _pass(self, passes: Passes, query: Query, key_id: str, alone: bool) -> Floats:
        if not self.is_quick(query):
            return await self._threads.run(key_id, lambda: passes.predictor.logits(query))
        if alone or query.nodes is not None:
            return passes.predictor.logits(query)
        return await passes.shared(query)

    async def _compute(self, query: Query, key_id: str, work: Callable[[], Result]) -> Result:
        return work() if self.is_quick(query) else await self._threads.run(key_id, work)

    def _defended_answer(
        self, query: Query, logits: Floats, context: Context, recalled: Records, output: Output
    ) -> Answer:
        for name, defense in self._filters:
            own = replace(context, records=recalled[name]) if name in recalled else context
            logits = defense.filter(query, logits, own)
        answer = _plain_answer(logits, output)
        if (probs := answer.probs) is None:
            return answer
        for defense in self.defenses.values():
            probs = defense.publish(probs)
        return Answer(probs.argmax(1), probs)

    async def _run_scorings(self, queries: list[Query]) -> list[Evidence]:
        assert self._watcher is not None
        batches = groups(queries, SHARED_SIZE)
        return [each for group in batches for each in self._watcher.evidence(group, self.secret)]


def _plain_answer(logits: Floats, output: Output) -> Answer:
    if output == "labels":
        return Answer(logits.argmax(1))
    probs = softmax(logits, axis=1)
    return Answer(probs.argmax(1), probs)
