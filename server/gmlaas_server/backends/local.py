"""The backend whose network runs in this process: a built-in one, or an owner's imported module."""

import asyncio
from pathlib import Path

from gmlaas_server.backends.base import Backend
from gmlaas_server.batching import BATCH_SIZE, SHARED_SIZE, Coalescer, groups, joined, size_of
from gmlaas_server.inference.predictor import Predictor, load_predictor
from gmlaas_server.metering.admission import Threads
from gmlaas_server.settings import Settings
from gmlaas_shared.backbones.serving import lay_out_for_serving
from gmlaas_shared.card import Card
from gmlaas_shared.models.folder import model_name
from gmlaas_shared.query import Floats, Query

SHARED_VALUES = 2**19  # a shared pass copies its queries' features, which should stay in the cache


class LocalBackend(Backend):
    """Small concurrent queries to a built-in network share a forward pass.

    An imported module gets each query alone in one thread, since it may be slow, and not thread-safe.
    """

    predictor: Predictor

    def __init__(self, card: Card, predictor: Predictor, *, imported: bool) -> None:
        super().__init__(card)
        self.predictor, self.imported = predictor, imported
        self._graphs, self._hosted_pairs = Coalescer(self._run_together), Coalescer(self._run_together)
        if imported:
            self.threads = Threads(1)

    def open(self, secret: bytes) -> None:
        if not self.imported:
            lay_out_for_serving(self.predictor.network)
        self.predictor.open(secret)

    def is_quick(self, query: Query) -> bool:
        runs_owners_code = self.imported and query.nodes is None  # ids are only looked up
        return not runs_owners_code and size_of(query) <= BATCH_SIZE

    async def logits(self, query: Query, key_id: str, *, alone: bool) -> Floats:
        if alone or query.nodes is not None or not self.is_quick(query):
            return await self.run(query, key_id, lambda: self.predictor.logits(query))
        return await (self._hosted_pairs if query.x is None else self._graphs).submit(query)

    async def _run_together(self, queries: list[Query]) -> list[Floats]:
        results: list[Floats] = []
        for group in groups(queries, min(SHARED_SIZE, SHARED_VALUES // self.card.features)):
            if results:
                await asyncio.sleep(0)  # for health checks, and requests that are still arriving
            logits, start = self.predictor.logits(joined(group)), 0
            for query in group:
                results.append(logits[start : start + query.rows])
                start += query.rows
        return results


def load_local(folder: Path, settings: Settings) -> Backend:
    predictor = load_predictor(folder, settings.device)
    card = card_of(folder, predictor, settings)
    return LocalBackend(card, predictor, imported=not predictor.network.shares_batches)


def card_of(folder: Path, predictor: Predictor, settings: Settings) -> Card:
    spec, data = predictor.network.spec, predictor.data
    return Card(
        name=model_name(folder),
        task=spec.task,
        kind=spec.kind,
        features=spec.features,
        feature_range=data.feature_range,
        classes=spec.classes,
        output="probs",
        hosted_nodes=0 if spec.task == "graph" else len(data.x),
        limits=settings.request_limits,
        **spec.schema_fields(),
    )


def replacement_for(victim: Backend, predictor: Predictor) -> Backend:
    """To serve a defense's own model. It may call an imported victim's code, so it then shares its thread."""
    victim_imported = isinstance(victim, LocalBackend) and victim.imported
    imported = victim_imported or not predictor.network.shares_batches
    backend = LocalBackend(victim.card, predictor, imported=imported)
    if imported == victim_imported:
        backend.threads = victim.threads
    return backend
