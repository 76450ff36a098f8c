"""A request goes one way: authenticate, admit, read, validate, judge, charge, predict, filter, encode.

Reading and encoding belong to HTTP, in `http/routes/exchange.py`. The other steps are here, in that order.
"""

import asyncio
import hmac
import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from blake3 import blake3

from gmlaas_server import metrics
from gmlaas_server.batching import Coalescer
from gmlaas_server.defenses import Context
from gmlaas_server.evidence import Outliers
from gmlaas_server.inference.hosted import HostedModel, Records
from gmlaas_server.inference.predictor import pick_device
from gmlaas_server.metering.admission import LARGE_BYTES, QueueSlot, Quota, Result, Threads
from gmlaas_server.metering.altered import Altered
from gmlaas_server.metering.meter import Charge, retry_mark
from gmlaas_server.metering.receipt import BAD_KEY, Receipt
from gmlaas_server.metering.store import ID_LENGTH, Store, account_of
from gmlaas_server.metering.tracking import Tracking
from gmlaas_server.settings import Settings
from gmlaas_server.stores.scopes import Served
from gmlaas_shared import errors
from gmlaas_shared.card import Card, Usage
from gmlaas_shared.models.folder import model_name
from gmlaas_shared.query import Answer, Query, check

# How long a key is trusted before its body is read. The charge checks it again, so revocation is immediate.
TRUST_SECONDS = 1.0
MAX_REMEMBERED = 4096  # keys


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.device = pick_device(settings.device)
        self._models = {name: HostedModel(path, settings) for name, path in _named(settings.model).items()}
        self.cards = {name: model.card for name, model in self._models.items()}
        self.store = Store(settings)
        self._receipts: dict[str, bytes] = {}  # what each model's are bound to
        self._trusted_until: dict[str, float] = {}
        self._requests = Quota(settings.max_queue, "requests")
        self._space = Quota(settings.max_queue_bytes, "bytes")
        self._lookups = Quota(settings.max_queue, "lookups")
        self._in_flight = 0
        self._threads = Threads()
        self._recalls = Coalescer(self._run_recalls)

    @property
    def identities(self) -> set[str]:
        return {model.identity.digest for model in self._models.values()}

    async def open(self) -> None:
        stored, chosen = await self.store.open(), self.settings.secret
        secret = chosen.get_secret_value().encode() if chosen else stored
        served = [Served(name, *model.identity) for name, model in self._models.items()]
        scopes = await self.store.scopes(served)
        for name, model in self._models.items():
            scope = scopes[name]
            model.tracking = replace(model.tracking, scope=scope.name)
            model.open(hmac.digest(secret, scope.name.encode(), "sha256"))
            self._receipts[name] = scope.receipts.encode()
            metrics.ALTERED.labels(name)  # so that it shows 0 rather than nothing
        await self.store.track([model.tracking for model in self._models.values()])

    async def usage(self, key: str) -> Usage:
        account = account_of(key)
        # Keys that have not yet predicted here have one share, so made-up ones leave room for the rest.
        self._lookups.take(share := account if account in self._trusted_until else "", 1)
        try:
            usage = await self.store.usage(account)
        finally:
            self._lookups.release(share, 1)
        if usage is None or usage.revoked:
            self._trusted_until.pop(account, None)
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

    async def authenticate(self, key: str) -> str:
        """The key's account."""
        account = account_of(key)
        if self._trusted_until.get(account, 0) < time.monotonic():
            await self.usage(key)
            self._trust(account)
        return account

    def admit(self, account: str) -> QueueSlot:
        return QueueSlot(account, self._requests, self._space)

    async def run(self, account: str, size: int, work: Callable[[], Result]) -> Result:
        """Do work on so many bytes: at once if they are few, else in a thread."""
        return work() if size <= LARGE_BYTES else await self._threads.run(account, work)

    async def predict(
        self, account: str, card: Card, query: Query, idempotency_key: str | None = None, size: int = 0
    ) -> tuple[Answer, Receipt]:
        """The steps between reading and encoding. `size` is that of the body in which the query came."""
        model, key_id = self._models[card.name], account[:ID_LENGTH]
        retry = await self.run(account, size, lambda: self._validate(model, card, query, idempotency_key))
        receipt = None
        self._in_flight += 1
        try:
            charge, outliers = await self._judge(model, query, Charge(account, query.rows, retry))
            receipt = await self._charge(charge)
            alone = self._is_alone(charge)
            logits = await model.backend.logits(query, key_id, alone=alone)
            context = Context(receipt.start, model.secret, key_id, bool(receipt.flagged), outliers)
            recalled = await self._recall(model.tracking, key_id, receipt.marks) if receipt.marks else {}
            answer, altered = await model.filter(query, logits, context, recalled, alone=alone)
        except Exception:  # such as an imported model that fails on this query
            if receipt and not receipt.retried:
                with suppress(errors.Unavailable):
                    await self.store.refund(charge)
            raise
        finally:
            self._in_flight -= 1
        if altered:
            self.store.altered.add(Altered(account, card.name, altered, charge.receipt_name))
        return answer, receipt

    def _validate(self, model: HostedModel, card: Card, query: Query, idempotency_key: str | None) -> str:
        """Refuse what the card or a defense forbids. Returns the mark that a retry must match, if any."""
        check(query, card)
        for defense in model.defenses.values():
            defense.check(query)
        if idempotency_key is None:
            return ""
        return retry_mark(idempotency_key, query.digest(lambda: blake3(self._receipts[card.name])))

    async def _judge(self, model: HostedModel, query: Query, charge: Charge) -> tuple[Charge, Outliers]:
        """Add the defenses' evidence and records to the charge, which stores them in the same atomic step."""
        tracking, key_id = model.tracking, charge.account[:ID_LENGTH]
        if not (tracking.watch or tracking.shelves):
            return charge, None
        if not model.backend.is_quick(query):  # no long work for a key that will be refused anyway
            await self._charge(charge._replace(evidence=tracking.header, trial=True))
        items, outliers = await model.evidence(query, key_id, alone=self._is_alone(charge))
        shelving = tracking.shelving(await model.records(query, key_id)) if tracking.shelves else b""
        return charge._replace(evidence=tracking.header + items, shelving=shelving), outliers

    async def _charge(self, charge: Charge) -> Receipt:
        receipt = await self.store.charge(charge)
        receipt.raise_if_refused(charge.rows)
        self._trust(charge.account)
        return receipt

    def _is_alone(self, charge: Charge) -> bool:
        """Whether to share no work: a retry must get the very same answer, and an idle server cannot gain."""
        return bool(charge.retry) or self._in_flight == 1

    def _trust(self, account: str) -> None:
        if len(self._trusted_until) >= MAX_REMEMBERED:
            self._trusted_until.clear()
        self._trusted_until[account] = time.monotonic() + TRUST_SECONDS

    async def _recall(self, tracking: Tracking, key_id: str, marks: str) -> Records:
        """The key's records, as far as they reached when the request was first charged."""
        return {
            name: await self._recalls.lead((key_id, tracking.scope, name, mark))
            for (name, shelf), mark in zip(tracking.shelves.items(), marks.split(","), strict=False)
            if shelf.recalled
        }

    async def _run_recalls(self, wanted: list[tuple[str, str, str, str]]) -> list[list[bytes]]:
        """A key's concurrent requests mostly want the same records, which are then fetched once."""
        distinct = list(set(wanted))
        fetched = await asyncio.gather(*(self.store.records(*each) for each in distinct))
        found = dict(zip(distinct, fetched, strict=True))
        return [found[each] for each in wanted]


def _named(folders: list[Path]) -> dict[str, Path]:
    named: dict[str, Path] = {}
    for folder in folders:
        name = model_name(folder)
        if named.setdefault(name, folder) is not folder:
            raise errors.BadSetting(f"two models are named {name}: {named[name]} and {folder}")
    return named
