"""Reading from the store how each key stands with each model's defenses."""

import asyncio
import base64
from collections.abc import Mapping, Sequence
from typing import Any

from gmlaas_server.metering.tracking import Tracking
from gmlaas_shared.protocol.suspicion import Suspicion


class Suspicions:
    def __init__(self, redis: Any) -> None:
        self._redis = redis
        # By model and shelf, with its newest record then. The page asks often, and `assess` can be slow.
        self._assessed: dict[tuple[str, str], tuple[Any, Suspicion]] = {}

    async def read(self, accounts: Mapping[str, str], trackings: Sequence[Tracking]) -> list[Suspicion]:
        """Of these accounts, which are given by id. The most suspect first."""
        found = []
        for tracking in trackings:
            if tracking.watch:
                found += await self._from_evidence(accounts, tracking)
            for defense in tracking.assessors:
                found += await self._from_records(accounts, tracking, defense)
        return sorted(found, key=lambda each: (-each.level, each.key_id, each.model))

    async def _from_evidence(self, accounts: Mapping[str, str], tracking: Tracking) -> list[Suspicion]:
        pipe = self._redis.pipeline(transaction=False)
        for account in accounts.values():
            pipe.hget(f"gmlaas:key:{account}:standing", tracking.scope)
        standings = zip(accounts, await pipe.execute(), strict=True)
        return [tracking.suspicion(key_id, standing) for key_id, standing in standings if standing]

    async def _from_records(
        self, accounts: Mapping[str, str], tracking: Tracking, defense: str
    ) -> list[Suspicion]:
        shelves = [
            f"gmlaas:key:{account}:records:{tracking.scope}:{defense}" for account in accounts.values()
        ]
        pipe, found = self._redis.pipeline(transaction=False), []
        for shelf in shelves:
            pipe.zrevrange(shelf, 0, 0, withscores=True)
        for key_id, shelf, newest in zip(accounts, shelves, await pipe.execute(), strict=True):
            if not newest:
                continue
            known = self._assessed.get((tracking.model, shelf))
            if known is None or known[0] != newest:
                records = [*map(base64.b64decode, await self._redis.zrangebyscore(shelf, 0, "+inf"))]
                suspicion = await asyncio.to_thread(tracking.assess, key_id, defense, records)
                known = self._assessed[tracking.model, shelf] = newest, suspicion
            found.append(known[1])
        return found
