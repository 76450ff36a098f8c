"""A model being served: its backend, and the part that its defenses play in each step of a request."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from gmlaas_server.backends import open_backend
from gmlaas_server.backends.local import replacement_for
from gmlaas_server.batching import SHARED_SIZE, Coalescer, groups
from gmlaas_server.defense_parts.storage import open_defense
from gmlaas_server.defenses import Context, Evidence
from gmlaas_server.defenses.tracing import Tracer
from gmlaas_server.inference.identity import model_identity
from gmlaas_server.metering.kept import Additions, KeptItems, Sample
from gmlaas_server.metering.tracking import Tracking
from gmlaas_server.settings import Settings
from gmlaas_shared.errors import BadSetting
from gmlaas_shared.outputs import output_kind
from gmlaas_shared.query import Answer, Floats, Query

Records = Mapping[str, Sequence[bytes]]  # by defense
ToKeep = list[tuple[Sample, Additions]]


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
        self._tracers = {name: each for name, each in defenses.items() if isinstance(each, Tracer)}
        self._publishers = [defense.publish for defense in defenses.values()]
        # Starting to score costs as much as ten small queries.
        self._scorings = Coalescer(self._run_scorings, patience=8)

        self.tracking = Tracking(
            model=self.card.name,
            scope=self.identity.digest,
            watch=next(iter(watches.values()), None),
            shelves={name: shelf for name, defense in defenses.items() if (shelf := defense.shelf())},
            assessors={name: each.assess for name, each in defenses.items() if each.overrides("assess")},
            keeps_items=bool(self._tracers),
        )

    def open(self, secret: bytes, kept: KeptItems | None = None) -> None:
        """Without `kept`, the items that a tracing defense marks are not kept."""
        self.secret, self._kept = secret, kept
        self._victim.open(secret)
        if self.backend is not self._victim:
            self.backend.open(secret)

    async def close(self) -> None:
        await self._victim.close()

    async def true_answer(self, query: Query, key_id: str, *, alone: bool) -> Answer:
        """The victim's own, with no defense."""
        return self._kind.answer(await self._victim.logits(query, key_id, alone=alone), self.card.output)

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

        def work() -> tuple[Answer, int, ToKeep]:
            true = self._kind.answer(true_logits, self.card.output)  # first, as a filter may work in place
            served, to_keep = self._filtered(query, logits, context, recalled)
            return served, self._kind.changed(true, served), to_keep

        served, altered, to_keep = await self.backend.run(query, context.key_id, work)
        for sample, additions in to_keep:
            assert self._kept is not None
            self._kept.add(sample, additions)
        return served, altered

    def _filtered(
        self, query: Query, logits: Floats, context: Context, recalled: Records
    ) -> tuple[Answer, ToKeep]:
        to_keep: ToKeep = []
        for name in self._filters:
            if (tracer := self._tracers.get(name)) is None:
                own = replace(context, records=recalled[name]) if name in recalled else context
                logits = self.defenses[name].filter(query, logits, own)
            elif (marks := tracer.mark(query, logits, context)) and self._kept:
                sample = tracer.sample(query, context.key_id, self.tracking.scope, name)
                if new := [mark for mark in marks if self._kept.wants(sample, mark.id)]:
                    to_keep.append((sample, tracer.additions(query, new, sample.limit)))
        return self._kind.published(self._kind.answer(logits, self.card.output), self._publishers), to_keep

    async def _run_scorings(self, queries: list[Query]) -> list[Evidence]:
        assert self._watcher is not None
        batches = groups(queries, SHARED_SIZE)
        return [each for group in batches for each in self._watcher.evidence(group, self.secret)]
