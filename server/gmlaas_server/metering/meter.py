"""Calls of the metering script, on a connection of their own."""

import asyncio
import hashlib
from typing import Any, NamedTuple

import hiredis
from redis.asyncio import ConnectionPool
from redis.exceptions import NoScriptError

from gmlaas_server.batching import Coalescer
from gmlaas_server.evidence import CONSTANTS
from gmlaas_server.limits import OFF, parse_rate
from gmlaas_server.metering.receipt import Receipt
from gmlaas_server.settings import Settings
from gmlaas_server.stores.redisclient import lua

RECEIPT_SECONDS = 24 * 3600
SCRIPT = CONSTANTS + lua("periods.lua", "evidence.lua", "total.lua", "receipts.lua", "meter.lua")
SHA = hashlib.sha1(SCRIPT.encode()).hexdigest()  # Redis's name for it


class Charge(NamedTuple):
    account: str
    rows: int
    retry: str = ""  # from `retry_mark`, for a request with an idempotency key
    evidence: bytes = b""
    shelving: bytes = b""
    trial: bool = False  # only ask whether it would be refused
    model: str = ""
    work: int = 0  # from `unpaid_work`
    key_hash: str = ""  # of the secret that the request brought, unless it is the account's first
    judged: bool = True  # False if the defenses were left out, because the key was trusted

    @property
    def receipt_name(self) -> str:
        return self.retry.partition(" ")[0]


def retry_mark(idempotency_key: str, digest: str) -> str:
    """The name of a request's receipt, and what a retry must match."""
    return f"{hashlib.sha256(idempotency_key.encode()).hexdigest()[:32]} {digest[:32]}"


def _terms(settings: Settings) -> bytes:
    """In the order in which meter.lua reads them."""
    work_rate, _ = parse_rate(settings.work_rate) or (OFF, OFF)
    work_burst = max(work_rate, settings.max_nodes + settings.max_edges)  # any request on the card fits
    terms = [
        *(settings.limit or (OFF, OFF)),
        settings.burst or OFF,  # it also holds for a key with its own rate
        OFF if settings.budget is None else settings.budget,
        int(settings.key_budget.monthly),
        *(parse_rate(settings.total_rate) or (OFF, OFF)),
        work_rate,
        work_burst,
        RECEIPT_SECONDS,
        settings.max_receipts,
    ]
    return "".join(f"{term} " for term in terms).encode()


class Meter:
    """Skips redis-py's client and pool, which would take longer than Redis does."""

    def __init__(self, pool: ConnectionPool, settings: Settings) -> None:
        self._pool, self._connection = pool, pool.make_connection()
        # One limit on the whole call, as the connection's own starts a task for each write.
        self._seconds, self._connection.socket_timeout = self._connection.socket_timeout, None
        self._terms = _terms(settings)
        self.charge = Coalescer(self._run).lead

    async def close(self) -> None:
        await self._connection.disconnect()

    async def _run(self, charges: list[Charge]) -> list[Receipt]:
        """Concurrent charges share one call."""
        keys: list[str] = []
        arguments: list[Any] = [self._terms]
        for each in charges:
            keys.append(f"gmlaas:key:{each.account}")
            line = f"{each.rows} {each.work} {each.trial:d} {each.judged:d} {each.model} {each.key_hash}"
            arguments += line, each.retry, each.evidence, each.shelving
        async with asyncio.timeout(self._seconds):
            await self._pool.ensure_connection(self._connection)
            try:
                replies = await self._call("EVALSHA", SHA, len(keys), *keys, *arguments)
            except NoScriptError:  # it did not run, so this is no second charge
                replies = await self._call("EVAL", SCRIPT, len(keys), *keys, *arguments)
        return [Receipt.of(*reply) for reply in replies]

    async def _call(self, *command: Any) -> Any:
        """A call that is cut short drops the connection, so its reply cannot be taken for the next one's."""
        await self._connection.send_packed_command(hiredis.pack_command(command))
        return await self._connection.read_response()
