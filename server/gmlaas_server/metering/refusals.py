"""Counting each key's refused requests by the hour, for the operator."""

import asyncio
from collections import Counter
from contextlib import suppress
from typing import Any

from redis.exceptions import RedisError

from gmlaas_server.stores.redisclient import lua
from gmlaas_shared.errors import Refusal

SCRIPT = lua("periods.lua", "refusals.lua")
GATHER_SECONDS = 0.1


class RefusalCounts:
    """Writes now and then, so that a flood of refusals costs the store next to nothing."""

    def __init__(self, redis: Any) -> None:
        self._redis = redis
        self._waiting: Counter[tuple[str, str]] = Counter()
        self._writing = asyncio.Lock()
        self._task: asyncio.Task[None] | None = None

    def add(self, account: str, refusal: Refusal) -> None:
        self._waiting[account, refusal.type.rpartition(":")[2]] += 1
        if self._task is None:
            self._task = asyncio.create_task(self._keep_writing())

    async def flush(self) -> None:
        async with self._writing:
            batch, self._waiting = self._waiting, Counter()
            keys = [f"gmlaas:key:{account}" for account, _ in batch]
            arguments = [value for (_, reason), count in batch.items() for value in (reason, count)]
            if batch:
                with suppress(RedisError, OSError):  # nothing is billed by these counts
                    await self._redis.eval(SCRIPT, len(keys), *keys, *arguments)

    async def close(self) -> None:
        await self.flush()
        if self._task is not None:
            self._task.cancel()
            self._task = None

    async def _keep_writing(self) -> None:
        while self._waiting:
            await self.flush()
            await asyncio.sleep(GATHER_SECONDS)
        self._task = None
