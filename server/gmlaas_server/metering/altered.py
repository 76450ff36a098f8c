"""Counting the answers that defenses altered, for the operator alone."""

import asyncio
from typing import Any, NamedTuple

from redis.exceptions import RedisError

from gmlaas_server import metrics
from gmlaas_server.stores.redisclient import lua

SCRIPT = lua("altered.lua")
MAX_WAITING = 10_000  # requests, while Redis is away


class Altered(NamedTuple):
    """Of one request."""

    account: str
    model: str
    rows: int
    receipt: str  # its name, or "" for a request without an idempotency key


class AlteredCounts:
    """Writes in the background: a reply that waited for it would show the client that it was altered."""

    def __init__(self, redis: Any) -> None:
        self._redis = redis
        self._waiting: list[Altered] = []
        self._task: asyncio.Task[None] | None = None

    def add(self, altered: Altered) -> None:
        self._waiting.append(altered)
        self._start()

    async def flush(self) -> None:
        """Wait until all that was added is in the store, or Redis has failed."""
        for _ in range(2):  # the write in progress, then what was waiting for it
            self._start()
            if self._task is not None and not self._task.done():
                await asyncio.shield(self._task)

    def _start(self) -> None:
        if self._waiting and (self._task is None or self._task.done()):
            self._task = asyncio.create_task(self._write())

    async def _write(self) -> None:
        batch, self._waiting = self._waiting, []
        keys = [f"gmlaas:key:{each.account}" for each in batch]
        arguments = [value for each in batch for value in (each.rows, each.receipt)]
        try:
            added = await self._redis.eval(SCRIPT, len(keys), *keys, *arguments)
        except (RedisError, OSError):  # the next `add` or `flush` tries again
            self._waiting = (batch + self._waiting)[-MAX_WAITING:]
            return
        for each, rows in zip(batch, added, strict=True):
            metrics.ALTERED.labels(each.model).inc(rows)
        self._task = None
        self._start()
