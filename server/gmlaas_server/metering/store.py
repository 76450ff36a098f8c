"""The store as requests use it: finding a key's account, charging it, and giving a charge back."""

import asyncio
from collections.abc import Sequence

from redis.exceptions import RedisError

from gmlaas_server.batching import Coalescer
from gmlaas_server.metering.accounts import ID_LENGTH, ROTATED, Account, account_of, new_key, read_accounts
from gmlaas_server.metering.keys import KeyStore
from gmlaas_server.metering.meter import Charge, Meter
from gmlaas_server.metering.receipt import Receipt
from gmlaas_server.metering.tracking import Tracking
from gmlaas_server.settings import Settings
from gmlaas_server.stores.database import starting
from gmlaas_server.stores.redischecks import RedisChecks
from gmlaas_server.stores.redisclient import lua, reachable, unavailable

__all__ = ["ID_LENGTH", "Store", "account_of", "new_key"]


class Store(KeyStore):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._settings = settings
        self._checks = RedisChecks(self._redis) if settings.redis else None
        self._meter = Meter(self._redis.connection_pool, settings)
        self._seconds = self._redis.connection_pool.connection_kwargs.get("socket_timeout")
        self._lookups = Coalescer(self._run_lookups)

    async def close(self) -> None:
        await self._meter.close()
        await super().close()

    async def track(self, trackings: Sequence[Tracking]) -> None:
        """Keep the state of these models' defenses. It fails if the store is not fit to."""
        self._reports.trackings = trackings
        with starting():
            await self._check()

    async def ping(self) -> None:
        with reachable(self._redis):
            await self._check()

    async def find(self, key_hash: str) -> Account | None:
        """The account that has, or once had, the secret with this hash."""
        with reachable(self._redis):
            async with asyncio.timeout(self._seconds):  # the wait for the call before counts too
                return await self._lookups.submit(key_hash)

    async def charge(self, charge: Charge) -> Receipt:
        if self.embedded.failure:  # a restart would forget the charge
            raise unavailable(self._redis, self.embedded.failure)
        try:
            if self._checks:
                await self._checks.eviction()
            return await self._meter.charge(charge)
        except (RedisError, OSError) as error:
            raise unavailable(self._redis, error) from error

    async def refund(self, charge: Charge, receipt: Receipt) -> None:
        script, key = lua("periods.lua", "receipts.lua", "refund.lua"), f"gmlaas:key:{charge.account}"
        arguments = charge.rows, charge.receipt_name, receipt.hour, receipt.retried
        with reachable(self._redis):
            await self._redis.eval(script, 1, key, *arguments)

    async def _check(self) -> None:
        """Whether a charge would succeed. PING also works on a full, read-only or restricted Redis."""
        await self._write_meta()
        if self._checks:
            await self._checks.eviction(now=True)
            await self._checks.commands(
                with_evidence=any(each.watch or each.shelves for each in self._reports.trackings),
                with_kept_items=any(each.keeps_items for each in self._reports.trackings),
            )
            await self._meter.charge(Charge("nobody", 1, trial=True))
        elif self.embedded.failure:
            await self.embedded.save()

    async def _run_lookups(self, hashes: list[str]) -> list[Account | None]:
        """Concurrent lookups share their calls, so no flood of keys can use up the connections."""
        rotated = await self._redis.hmget(ROTATED, hashes)
        names = [account or key_hash for account, key_hash in zip(rotated, hashes, strict=True)]
        found = {each.name: each for each in await read_accounts(self._redis, [*{*names}], self._settings)}
        return [found.get(name) for name in names]
