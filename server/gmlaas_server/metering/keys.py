"""What the operator does to keys, and reads of them."""

import base64
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from gmlaas_server.metering.accounts import ACCOUNTS, ID_LENGTH, ROTATED, account_of
from gmlaas_server.metering.altered import AlteredCounts
from gmlaas_server.metering.changes import KeyChanges
from gmlaas_server.metering.directory import Directory, Selection
from gmlaas_server.metering.kept import KeptItems
from gmlaas_server.metering.refusals import RefusalCounts
from gmlaas_server.metering.reports import Reports
from gmlaas_server.settings import Settings
from gmlaas_server.stores.database import Database
from gmlaas_server.stores.redisclient import lua, reachable
from gmlaas_shared.errors import Invalid, NotFound
from gmlaas_shared.protocol.keyreport import KeyPage, KeyReport
from gmlaas_shared.protocol.suspicion import Suspicion

NOTE_CHANGE = lua("periods.lua") + "note_change(KEYS[1])"


class KeyStore(Database):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.altered, self.refusals = AlteredCounts(self._redis), RefusalCounts(self._redis)
        self.kept = KeptItems(self._redis)
        self._reports = Reports(self._redis, settings)
        self._directory = Directory(self._redis, self._reports)

    async def close(self) -> None:
        await self.kept.flush()
        await self.altered.flush()
        await self.refusals.close()
        await super().close()

    async def add(self, key: str, name: str = "client", **given: Any) -> KeyReport:
        """Register a key, with any other fields of `KeyChanges`. Limits left out follow the server's."""
        account, changes = account_of(key), KeyChanges(name=name, **given)
        zeros = dict.fromkeys(["revoked", "queries", "requests", "throttled"], 0)
        with reachable(self._redis):
            await self._write_meta()
            now = await self._now()
            pipe = self._redis.pipeline().hset(ACCOUNTS, account[:ID_LENGTH], account)
            return await self._write(account, changes.stored(now) | zeros | {"created": now}, pipe)

    async def update(self, key_id: str, changes: KeyChanges) -> KeyReport:
        with reachable(self._redis):
            return await self._write(await self._account(key_id), changes.stored(await self._now()))

    async def rotate(self, key_id: str, key: str) -> KeyReport:
        """Make `key` the account's only secret."""
        with reachable(self._redis):
            account = await self._account(key_id)
            if await self._redis.hget(f"gmlaas:key:{account}", "revoked") != "0":
                raise Invalid("this key is revoked for good; create another")
            pipe = self._redis.pipeline().hset(ROTATED, account_of(key), account)
            return await self._write(account, {"secret": account_of(key)}, pipe)

    async def revoke(self, key_id: str) -> KeyReport:
        with reachable(self._redis):
            return await self._write(await self._account(key_id), {"revoked": 1})

    async def reset(self, key_id: str) -> KeyReport:
        """Renew the budget and the rate. Usage by month and by hour stays."""
        await self._flush()
        zeros = dict.fromkeys(["queries", "requests", "throttled", "altered", "stamp"], 0)
        with reachable(self._redis):
            return await self._write(await self._account(key_id), zeros | {"wanted": None})

    async def clear(self, key_id: str) -> KeyReport:
        """Forget a key's flags and evidence, and the records that its answers depend on."""
        names = ["standing"]
        for tracking in self._reports.trackings:
            names.append(f"seen:{tracking.scope}")
            names += [
                f"records:{tracking.scope}:{name}" for name, on in tracking.shelves.items() if on.recalled
            ]
        with reachable(self._redis):
            key = f"gmlaas:key:{(account := await self._account(key_id))}"
            pipe = self._redis.pipeline().unlink(*(f"{key}:{name}" for name in names))
            for tracking in self._reports.trackings:
                pipe.zrem(f"gmlaas:model:{tracking.scope}:suspects", key)
            return await self._write(account, {}, pipe)

    async def erase(self, key_id: str) -> KeyReport:
        """Delete the items that tracing defenses kept of a key, on every model."""
        with reachable(self._redis):
            account = await self._account(key_id)
            await self.kept.erase(key_id, f"gmlaas:key:{account}")
            await self.embedded.settle()
            return await self._write(account, {})

    async def report(self, key_id: str) -> KeyReport:
        await self._flush()
        with reachable(self._redis):
            return await self._report(await self._account(key_id))

    async def reports(self) -> list[KeyReport]:
        """Every key, by name."""
        await self._flush()
        with reachable(self._redis):
            keys = [key async for _, key in self._reports.read(await self._redis.hvals(ACCOUNTS))]
        return sorted(keys, key=lambda key: (key.name, key.id))

    async def page(self, selection: Selection, descending: bool, offset: int, limit: int | None) -> KeyPage:
        await self._flush()
        with reachable(self._redis):
            return await self._directory.page(selection, descending, offset, limit)

    async def page_of(self, key_ids: Sequence[str]) -> KeyPage:
        """Those of these keys that exist, in this order."""
        await self._flush()
        with reachable(self._redis):
            return await self._directory.page_of([*filter(None, await self._redis.hmget(ACCOUNTS, key_ids))])

    async def flagged(self) -> Counter[str]:
        """How many keys are flagged on each model."""
        with reachable(self._redis):
            return await self._directory.flagged()

    async def suspicions(self) -> list[Suspicion]:
        """Each key's standing with each defense that has judged it, the most suspect first."""
        found = [each for key in await self.reports() for each in key.suspicions]
        return sorted(found, key=lambda each: -each.level)

    async def records(self, key_id: str, scope: str, defense: str, mark: str = "+inf") -> list[bytes]:
        """A defense's records of a key, oldest first, up to a receipt's mark."""
        with reachable(self._redis):
            shelf = f"gmlaas:key:{await self._account(key_id)}:records:{scope}:{defense}"
            return list(map(base64.b64decode, await self._redis.zrangebyscore(shelf, 0, mark)))

    async def _write(self, account: str, fields: Mapping[str, Any], pipe: Any = None) -> KeyReport:
        """Set these fields, or delete those that are None, in one step with what `pipe` holds."""
        pipe, key = self._redis.pipeline() if pipe is None else pipe, f"gmlaas:key:{account}"
        if kept := {field: value for field, value in fields.items() if value is not None}:
            pipe.hset(key, mapping=kept)
        if gone := fields.keys() - kept.keys():
            pipe.hdel(key, *gone)
        await pipe.eval(NOTE_CHANGE, 1, key).execute()
        await self.kept.flush()
        await self.embedded.save()
        return await self._report(account)

    async def _report(self, account: str) -> KeyReport:
        (report,) = [key async for _, key in self._reports.read([account])]
        return report

    async def _flush(self) -> None:
        await self.altered.flush()
        await self.refusals.flush()

    async def _now(self) -> int:
        return int((await self._redis.time())[0])

    async def _account(self, key_id: str) -> str:
        account: str | None = await self._redis.hget(ACCOUNTS, key_id)
        if account is None:
            raise NotFound("no key has this id; `gmlaas keys list` shows them")
        return account
