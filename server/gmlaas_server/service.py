"""The one path of a request, free of HTTP: authenticate, validate, admit, charge, predict, cut."""

import hmac
import math
import os
import re
import time
from pathlib import Path

from scipy.special import softmax

from gmlaas_server.defenses import Context
from gmlaas_server.devices import pick_device
from gmlaas_server.evidence import Ledger
from gmlaas_server.inference import HostedModel, Records
from gmlaas_server.receipt import BAD_KEY, Receipt
from gmlaas_server.settings import Settings
from gmlaas_server.store import ID_LENGTH, Store, account_of
from gmlaas_shared import errors
from gmlaas_shared.card import Card, Limits, Usage
from gmlaas_shared.query import Answer, Query, check

# How long a key is trusted before its body is read. The charge checks it again, so revocation is immediate.
TRUST_SECONDS = 1.0


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.device = pick_device(settings.device)
        self._models = {
            name: HostedModel(path, self.device, settings.active_defenses(), name)
            for name, path in _named(settings.model).items()
        }
        self.store = Store(settings, [model.ledger for model in self._models.values()])
        limits = Limits(
            max_rows=settings.max_nodes,
            max_nodes=settings.max_nodes,
            max_edges=settings.max_edges,
            max_body_bytes=settings.max_body_bytes,
        )
        self.cards = {
            name: Card(
                name=name,
                task=model.spec.task,
                features=model.spec.features,
                feature_range=model.feature_range,
                classes=model.spec.classes,
                output=settings.output,
                hosted_nodes=model.hosted_nodes if settings.node_ids else 0,
                limits=limits,
            )
            for name, model in self._models.items()
        }
        self._trusted_until: dict[str, float] = {}
        self._in_flight = 0

    async def open(self) -> None:
        stored, chosen = await self.store.open(), self.settings.secret
        secret = chosen.get_secret_value().encode() if chosen else stored
        for name, model in self._models.items():
            model.open(hmac.digest(secret, name.encode(), "sha256"))

    async def authenticate(self, key: str) -> str:
        """The key's account."""
        account = account_of(key)
        if self._trusted_until.get(account, 0) < time.monotonic():
            await self.usage(key)
            self._trusted_until[account] = time.monotonic() + TRUST_SECONDS
        return account

    async def usage(self, key: str) -> Usage:
        usage = await self.store.usage(account_of(key))
        if usage is None or usage.revoked:
            raise errors.Unauthorized(BAD_KEY)
        return usage

    def card(self, name: str, usage: Usage | None = None) -> Card:
        """A model's card and, given a key's usage, that key's limits."""
        if name not in self.cards:
            raise errors.NotFound(f"there is no model named {name!r:.80}; GET /v1/models lists them")
        card = self.cards[name]
        if usage is None:
            return card
        own = usage.model_dump(include={"rate", "burst", "budget"})
        own["max_rows"] = min(card.limits.max_rows, usage.burst or math.inf)
        return card.model_copy(update={"limits": card.limits.model_copy(update=own)})

    async def predict(
        self, account: str, card: Card, query: Query, idempotency_key: str | None = None
    ) -> tuple[Answer, Receipt]:
        check(query, card)
        model = self._models[card.name]
        for defense in model.defenses.values():
            defense.check(query)
        if self._in_flight >= self.settings.max_queue:
            raise errors.Unavailable("the server is overloaded", retry_after=1)
        self._in_flight += 1
        try:
            retriable = idempotency_key is not None
            digest = f"{card.name}:{query.digest()}" if retriable else ""
            ledger, key_id = model.ledger, account[:ID_LENGTH]
            items, outliers = await model.evidence(query, alone=retriable)
            shelving = ledger.shelving(await model.records(query, key_id)) if ledger.shelves else b""
            receipt = await self.store.charge(
                account, query.rows, idempotency_key, digest, ledger.header + items, shelving
            )
            receipt.raise_if_refused(query.rows)
            context = Context(receipt.start, model.secret, key_id, bool(receipt.flagged), outliers)
            recalled = await self._recall(ledger, key_id, receipt.marks) if receipt.marks else None
            logits = await model.logits(query, context, recalled, alone=retriable)
        finally:
            self._in_flight -= 1
        if card.output != "probs":
            return Answer(logits.argmax(1)), receipt
        probs = softmax(logits, axis=1)
        for defense in model.defenses.values():
            probs = defense.publish(probs)
        return Answer(probs.argmax(1), probs), receipt

    async def _recall(self, ledger: Ledger, key_id: str, marks: str) -> Records:
        return {
            name: await self.store.records(key_id, ledger.model, name, mark)
            for (name, shelf), mark in zip(ledger.shelves.items(), marks.split(","), strict=False)
            if shelf.recalled
        }


def _named(folders: list[Path]) -> dict[str, Path]:
    named: dict[str, Path] = {}
    for folder in folders:
        name = Path(os.path.abspath(folder)).name  # noqa: PTH100 (a link keeps its own name)
        if not re.fullmatch(r"\w[\w.+-]*", name):
            raise errors.GmlaasError(f"{name!r} cannot name a model: use only letters, digits and . _ + -")
        if named.setdefault(name, folder) is not folder:
            raise errors.GmlaasError(f"two models are named {name}: {named[name]} and {folder}")
    return named
