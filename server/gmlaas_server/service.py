"""A request goes one way: authenticate, admit, read, validate, judge, charge, predict, filter, encode.

Reading and encoding belong to HTTP, in `http/routes/exchange.py`. The other steps are here, in that order.
"""

import asyncio
import hmac
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from blake3 import blake3

from gmlaas_server import metrics
from gmlaas_server.batching import Coalescer
from gmlaas_server.defenses import Context
from gmlaas_server.evidence import Outliers
from gmlaas_server.inference.devices import pick_device
from gmlaas_server.inference.hosted import HostedModel, Records
from gmlaas_server.metering.accounts import account_of
from gmlaas_server.metering.admission import LARGE_BYTES, QueueSlot, Quota, Result, Threads, unpaid_work
from gmlaas_server.metering.altered import Altered
from gmlaas_server.metering.callers import Caller, Callers
from gmlaas_server.metering.meter import Charge, retry_mark
from gmlaas_server.metering.receipt import Receipt, no_such_model
from gmlaas_server.metering.store import Store
from gmlaas_server.metering.tracking import Tracking
from gmlaas_server.sampling import RequestLog
from gmlaas_server.settings import Settings
from gmlaas_server.stores.scopes import Served
from gmlaas_shared import errors
from gmlaas_shared.card import Card
from gmlaas_shared.models.folder import model_name
from gmlaas_shared.protocol.keyreport import KeyUsage
from gmlaas_shared.query import Answer, Query, check


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.device = pick_device(settings.device)
        self._models = {name: HostedModel(path, settings) for name, path in _named(settings.model).items()}
        self.cards = {name: model.card for name, model in self._models.items()}
        self.store = Store(settings)
        self._receipts: dict[str, bytes] = {}  # what each model's are bound to
        self._callers = Callers(self.store, settings.max_queue)
        self._requests = Quota(settings.max_queue, "requests")
        self._space = Quota(settings.max_queue_bytes, "bytes")
        self._log = RequestLog(settings.request_log, settings) if settings.request_log else None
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
            model.open(hmac.digest(secret, scope.name.encode(), "sha256"), self.store.kept)
            self._receipts[name] = scope.receipts.encode()
            metrics.ALTERED.labels(name)  # so that it shows 0 rather than nothing
        await self.store.track([model.tracking for model in self._models.values()])

    async def close(self) -> None:
        if self._log:
            await self._log.close()
        for model in self._models.values():
            await model.close()
        await self.store.close()

    async def usage(self, key: str) -> KeyUsage:
        return (await self._callers.account(account_of(key))).usage()

    def card(self, name: str, usage: KeyUsage | None = None) -> Card:
        """A model's card and, given a key's usage, that key's limits."""
        if name not in self.cards or (usage and usage.models and name not in usage.models):
            raise no_such_model(name)
        card = self.cards[name]
        if usage is None:
            return card
        own = usage.model_dump(include={"rate", "burst", "budget"})
        own["max_rows"] = min(card.limits.max_rows, usage.burst or math.inf)
        return card.model_copy(update={"limits": card.limits.model_copy(update=own)})

    def cards_for(self, usage: KeyUsage) -> list[Card]:
        """Of the models that a key may use."""
        return [self.card(name, usage) for name in self.cards if name in (usage.models or self.cards)]

    async def authenticate(self, key: str) -> str:
        """The key's hash, by which the steps below know it."""
        return (await self._callers.get(account_of(key))).key_hash

    def admit(self, key_hash: str) -> QueueSlot:
        """Refusals within the slot are counted for the key."""
        caller = self._callers.known(key_hash)
        account = caller.account if caller else key_hash
        return QueueSlot(account, self._requests, self._space, self.store.refusals.add)

    async def run(self, key_hash: str, size: int, work: Callable[[], Result]) -> Result:
        """Do work on so many bytes: at once if they are few, else in a thread."""
        return work() if size <= LARGE_BYTES else await self._threads.run(key_hash, work)

    async def predict(
        self, key_hash: str, card: Card, query: Query, idempotency_key: str | None = None, size: int = 0
    ) -> tuple[Answer, Receipt]:
        """The steps between reading and encoding. `size` is that of the body in which the query came."""
        model, caller = self._models[card.name], await self._caller_of(key_hash, card.name)
        retry = await self.run(key_hash, size, lambda: self._validate(card, query, idempotency_key))
        rotated = key_hash if key_hash != caller.account else ""
        charge = Charge(
            caller.account, query.rows, retry, model=card.name, work=unpaid_work(query), key_hash=rotated
        )
        self._in_flight += 1
        try:
            receipt, outliers = await self._judge_and_charge(model, caller, query, charge, size)
            try:
                answer = await self._answer(model, caller, query, charge, receipt, outliers)
            except Exception:  # such as an imported model or an upstream that fails on this query
                with suppress(errors.Unavailable):
                    await self.store.refund(charge, receipt)
                raise
        finally:
            self._in_flight -= 1
        if self._log and not (receipt.retried or receipt.flagged):
            self._log.sample(card.name, query)
        return answer, receipt

    async def _caller_of(self, key_hash: str, model: str) -> Caller:
        caller = self._callers.known(key_hash)
        if not (caller and caller.may_use(model)):
            caller = await self._callers.look_up(key_hash)
        if not caller.may_use(model):
            raise no_such_model(model)
        return caller

    def _validate(self, card: Card, query: Query, idempotency_key: str | None) -> str:
        """Refuse what the card forbids. Returns the mark that a retry must match, if any."""
        check(query, card)
        if idempotency_key is None:
            return ""
        return retry_mark(idempotency_key, query.digest(lambda: blake3(self._receipts[card.name])))

    async def _judge_and_charge(
        self, model: HostedModel, caller: Caller, query: Query, charge: Charge, size: int
    ) -> tuple[Receipt, Outliers]:
        if not caller.trusted and model.defenses:
            try:
                await self.run(caller.key_hash, size, lambda: _check_with_defenses(model, query))
            except errors.Refusal:
                caller = await self._callers.look_up(caller.key_hash)  # it may have just become trusted
                if not caller.trusted:
                    raise
        if caller.trusted:
            receipt = await self._charge(caller, charge._replace(judged=False))
            if receipt.verdict == "ok":
                return receipt, None
            caller.trusted = False  # it is no longer, or was not when a retry was first sent
            await self.run(caller.key_hash, size, lambda: _check_with_defenses(model, query))
        charge, outliers = await self._judge(model, caller, query, charge)
        receipt = await self._charge(caller, charge)
        caller.trusted = receipt.trusted
        return receipt, outliers

    async def _judge(
        self, model: HostedModel, caller: Caller, query: Query, charge: Charge
    ) -> tuple[Charge, Outliers]:
        """Add the defenses' evidence and records to the charge, which stores them in the same atomic step."""
        tracking = model.tracking
        if not (tracking.watch or tracking.shelves):
            return charge, None
        if not model.backend.is_quick(query):  # no long work for a key that will be refused anyway
            await self._charge(caller, charge._replace(evidence=tracking.header, trial=True))
        items, outliers = await model.evidence(query, caller.id, alone=self._is_alone(charge))
        shelving = tracking.shelving(await model.records(query, caller.id)) if tracking.shelves else b""
        return charge._replace(evidence=tracking.header + items, shelving=shelving), outliers

    async def _charge(self, caller: Caller, charge: Charge) -> Receipt:
        receipt = await self.store.charge(charge)
        if receipt.verdict != "unjudged":
            receipt.raise_if_refused(charge.rows, charge.model)
            self._callers.confirm(caller)
        return receipt

    async def _answer(
        self,
        model: HostedModel,
        caller: Caller,
        query: Query,
        charge: Charge,
        receipt: Receipt,
        outliers: Outliers,
    ) -> Answer:
        """Predict and filter."""
        key_id, alone = caller.id, self._is_alone(charge)
        if receipt.trusted:
            return await model.true_answer(query, key_id, alone=alone)
        logits = await model.backend.logits(query, key_id, alone=alone)
        context = Context(receipt.start, model.secret, key_id, receipt.flagged, outliers)
        recalled = await self._recall(model.tracking, key_id, receipt.marks) if receipt.marks else {}
        answer, altered = await model.filter(query, logits, context, recalled, alone=alone)
        if altered:
            self.store.altered.add(Altered(caller.account, charge.model, altered, charge.receipt_name))
        return answer

    def _is_alone(self, charge: Charge) -> bool:
        """Whether to share no work: a retry must get the very same answer, and an idle server cannot gain."""
        return bool(charge.retry) or self._in_flight == 1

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


def _check_with_defenses(model: HostedModel, query: Query) -> None:
    for defense in model.defenses.values():
        defense.check(query)


def _named(folders: list[Path]) -> dict[str, Path]:
    named: dict[str, Path] = {}
    for folder in folders:
        name = model_name(folder)
        if named.setdefault(name, folder) is not folder:
            raise errors.BadSetting(f"two models are named {name}: {named[name]} and {folder}")
    return named
