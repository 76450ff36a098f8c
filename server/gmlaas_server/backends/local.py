"""The backends whose networks run in this process, and that of the built-in ones."""

import asyncio
from pathlib import Path

from gmlaas_server.backends.base import Backend
from gmlaas_server.backends.imported import ImportedBackend, ImportedReplacement, Sharing
from gmlaas_server.batching import Coalescer, groups, joined, shared_size, split_rows
from gmlaas_server.inference.predictor import Predictor, load_predictor
from gmlaas_server.settings import Settings
from gmlaas_shared.backbones.serving import lay_out_for_serving
from gmlaas_shared.card import Card
from gmlaas_shared.models.folder import model_name
from gmlaas_shared.models.imported.network import ImportedNetwork
from gmlaas_shared.query import Floats, Query


class LocalBackend(Backend):
    """Small concurrent queries to a built-in network share a forward pass."""

    predictor: Predictor

    def __init__(self, card: Card, predictor: Predictor) -> None:
        super().__init__(card)
        self.predictor = predictor
        self._graphs, self._hosted_pairs = Coalescer(self._run_together), Coalescer(self._run_together)

    def open(self, secret: bytes) -> None:
        lay_out_for_serving(self.predictor.network)
        self.predictor.open(secret)

    async def logits(self, query: Query, key_id: str, *, alone: bool) -> Floats:
        if alone or query.nodes is not None or not self.is_quick(query):
            return await self.run(query, key_id, lambda: self.predictor.logits(query))
        return await (self._hosted_pairs if query.x is None else self._graphs).submit(query)

    async def _run_together(self, queries: list[Query]) -> list[Floats]:
        results: list[Floats] = []
        for group in groups(queries, shared_size(self.card)):
            if results:
                await asyncio.sleep(0)  # for health checks, and requests that are still arriving
            results += split_rows(self.predictor.logits(joined(group)), group)
        return results


def load_local(folder: Path, settings: Settings) -> Backend:
    predictor = load_predictor(folder, settings.device)
    card, network = card_of(folder, predictor, settings), predictor.network
    if not isinstance(network, ImportedNetwork):
        return LocalBackend(card, predictor)
    sharing: Sharing = "across keys" if settings.share_across_keys else "within a key"
    return ImportedBackend(card, predictor, sharing if network.recipe.keeps_apart else "none")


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
    """To serve a defense's own model, which may call an imported victim's code."""
    if isinstance(victim, ImportedBackend) or not predictor.network.shares_batches:
        return ImportedReplacement(victim, predictor)
    backend = LocalBackend(victim.card, predictor)
    backend.threads = victim.threads
    return backend
