"""A model being served: its backend, and the part that its defenses play in each step of a request."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from gmlaas_server.backends import open_backend
from gmlaas_server.backends.local import replacement_for
from gmlaas_server.batching import SHARED_SIZE, Coalescer, groups
from gmlaas_server.defense_parts.storage import open_defense
from gmlaas_server.defenses import Context, Evidence
from gmlaas_server.inference.identity import model_identity
from gmlaas_server.metering.altered import altered_rows
from gmlaas_server.metering.tracking import Tracking
from gmlaas_server.settings import Settings
from gmlaas_shared.errors import BadSetting
from gmlaas_shared.outputs import output_kind
from gmlaas_shared.query import Answer, Floats, Query

Records = Mapping[str, Sequence[bytes]]  # by defense


class HostedModel:
    def __init__(self, folder: Path, settings: Settings) -> None:
        self._victim = victim = open_backend(folder, settings)
        hosted_nodes = victim.card.hosted_nodes if settings.node_ids else 0
        self.card = victim.card.model_copy(update={"output": settings.output, "hosted_nodes": hosted_nodes})
        self.identity, self._kind = model_identity(folder), output_kind(self.card)
        self.defenses = defenses = {
            name: open_defense(folder, name, given, victim.predictor)
            for name, given in settings.active_defenses().items()
        }

        others = {name: other for name, defense in defenses.items() if (other := defense.replacement())}
        if len(others) > 1:
            raise BadSetting(f"{' and '.join(others)} each replace the model, so only one of them can be on")
        self.backend = replacement_for(victim, *others.values()) if others else victim
        self._alters = bool(others) or any(each.overrides("filter", "publish") for each in defenses.values())

        watches = {name: watch for name, defense in defenses.items() if (watch := defense.watch())}
        if len(watches) > 1:
            raise BadSetting(f"{' and '.join(watches)} each flag keys, so only one of them can be on")
        self._watcher = next((defenses[name] for name in watches), None)
        # It may replace the logits. Filters that ran before it would be undone, which would show the flag.
        self._filters = sorted(defenses, key=lambda name: (name not in watches, defenses[name].filters_last))
        self._publishers = [defense.publish for defense in defenses.values()]
        # Starting to score costs as much as ten small queries.
        self._scorings = Coalescer(self._run_scorings, patience=8)

        self.tracking = Tracking(
            model=self.card.name,
            scope=self.identity.digest,
            watch=next(iter(watches.values()), None),
            shelves={name: shelf for name, defense in defenses.items() if (shelf := defense.shelf())},
            assessors={name: each.assess for name, each in defenses.items() if each.overrides("assess")},
        )

    def open(self, secret: bytes) -> None:
        self.secret = secret
        self._victim.open(secret)
        if self.backend is not self._victim:
            self.backend.open(secret)

    async def evidence(self, query: Query, key_id: str, *, alone: bool) -> Evidence:
        watcher = self._watcher
        if watcher is None:
            return Evidence()
        if alone or not self.backend.is_quick(query):
            return await self.backend.run(query, key_id, lambda: watcher.evidence([query], self.secret)[0])
        return await self._scorings.submit(query)

    async def records(self, query: Query, key_id: str) -> Records:
        context, shelves = Context(0, self.secret, key_id), self.tracking.shelves
        return await self.backend.run(
            query, key_id, lambda: {name: self.defenses[name].records(query, context) for name in shelves}
        )

    async def filter(
        self, query: Query, logits: Floats, context: Context, recalled: Records, *, alone: bool
    ) -> tuple[Answer, int]:
        """What to serve for the backend's `logits`, and in how many rows it differs from the victim's own."""
        if not self._alters:
            return self._kind.answer(logits, self.card.output), 0
        true_logits = logits
        if self.backend is not self._victim:
            true_logits = await self._victim.logits(query, context.key_id, alone=alone)

        def work() -> tuple[Answer, int]:
            true = self._kind.answer(true_logits, self.card.output)  # first, as a filter may work in place
            served = self._filtered(query, logits, context, recalled)
            return served, altered_rows(true, served)

        return await self.backend.run(query, context.key_id, work)

    def _filtered(self, query: Query, logits: Floats, context: Context, recalled: Records) -> Answer:
        for name in self._filters:
            own = replace(context, records=recalled[name]) if name in recalled else context
            logits = self.defenses[name].filter(query, logits, own)
        return self._kind.published(self._kind.answer(logits, self.card.output), self._publishers)

    async def _run_scorings(self, queries: list[Query]) -> list[Evidence]:
        assert self._watcher is not None
        batches = groups(queries, SHARED_SIZE)
        return [each for group in batches for each in self._watcher.evidence(group, self.secret)]
