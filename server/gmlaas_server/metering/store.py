"""Keys and their counters, in Redis or in an embedded stand-in that runs the same script."""

import asyncio
import base64
import hashlib
import secrets
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

from redis.exceptions import RedisError

from gmlaas_server.batching import Coalescer
from gmlaas_server.metering.altered import AlteredCounts
from gmlaas_server.metering.meter import Charge, Meter
from gmlaas_server.metering.receipt import OFF, Receipt
from gmlaas_server.metering.suspicions import Suspicions
from gmlaas_server.metering.tracking import Tracking
from gmlaas_server.settings import Rate, Settings, parse_rate
from gmlaas_server.stores.embedded import Embedded
from gmlaas_server.stores.redischecks import RedisChecks
from gmlaas_server.stores.redisclient import connect, lua, reachable, unavailable
from gmlaas_server.stores.scopes import META, Scope, Served, find_scopes, upgrade
from gmlaas_shared.card import Usage
from gmlaas_shared.errors import BadFolder, NotFound, ServerError
from gmlaas_shared.protocol.keyreport import KeyReport
from gmlaas_shared.protocol.suspicion import Suspicion

FORMAT = 2
KEY_PREFIX = "gml_"
ID_LENGTH = 12


def new_key() -> str:
    return KEY_PREFIX + secrets.token_urlsafe(32)


def account_of(key: str) -> str:
    """Only this hash is stored. Keys are 256 random bits, so a slow hash would add nothing."""
    return hashlib.sha256(key.encode()).hexdigest()


class Store:
    def __init__(self, settings: Settings) -> None:
        self._trackings: Sequence[Tracking] = ()  # of the models being served
        self.embedded = Embedded()  # idle if there is a Redis
        self._redis: Any = (
            connect(settings.redis.get_secret_value()) if settings.redis else self.embedded.client()
        )
        self._checks = RedisChecks(self._redis) if settings.redis else None
        budget = OFF if settings.budget is None else settings.budget
        self._defaults = {**_rate_fields(settings.limit), "budget": budget}
        self._burst = settings.burst
        self._meter = Meter(
            self._redis.connection_pool, [*self._defaults.values()], settings.max_receipts, self._burst
        )
        self._meta: dict[str, str] = {"format": str(FORMAT), "secret": secrets.token_hex(32)}
        self._seconds = self._redis.connection_pool.connection_kwargs.get("socket_timeout")
        self._lookups = Coalescer(self._run_lookups)
        self._suspicions = Suspicions(self._redis)
        self.altered = AlteredCounts(self._redis)

    async def open(self) -> bytes:
        """Get ready to serve, and return the secret that all replicas share."""
        with _starting():
            if await self._format() == 1:
                await upgrade(self._redis)
                await self._redis.hset(META, "format", FORMAT)
            await self._write_meta()
            self._meta = await self._redis.hgetall(META)
        return str(self._meta["secret"]).encode()

    async def scopes(self, models: Sequence[Served]) -> dict[str, Scope]:
        """Where the state of each model that is about to be served is kept, by its name."""
        with _starting():
            scopes = await find_scopes(self._redis, models, keep=True)
            self._meta = await self._redis.hgetall(META)
        return scopes

    async def scope(self, model: Served) -> str:
        """Where a model's state is kept. It needs no `open`, and changes nothing."""
        with _starting():
            await self._format()
            return (await find_scopes(self._redis, [model], keep=False))[model.name].name

    async def close(self) -> None:
        await self.altered.flush()
        await self._meter.close()
        await self._redis.aclose()
        await self.embedded.close()

    async def track(self, trackings: Sequence[Tracking]) -> None:
        """Keep the state of these models' defenses. It fails if the store is not fit to."""
        self._trackings = trackings
        with _starting():
            await self._check()

    async def ping(self) -> None:
        with reachable(self._redis):
            await self._check()

    async def swap_terms(self, terms: str) -> str | None:
        """Note what this server enforces, and return what the last one to start did."""
        with reachable(self._redis):
            before: str | None = await self._redis.set("gmlaas:terms", terms, get=True)
        return before

    async def add(
        self, key: str, name: str, budget: int | Literal["off"] | None = None, rate: str | None = None
    ) -> Usage:
        """Register a key. Limits left out follow the server's."""
        account = account_of(key)
        fields: dict[str, Any] = {"name": name, "revoked": 0, "queries": 0, "requests": 0, "throttled": 0}
        if budget is not None:
            fields["budget"] = OFF if budget == "off" else budget
        if rate is not None:
            fields |= _rate_fields(parse_rate(rate))
        with reachable(self._redis):
            await self._write_meta()
            pipe = self._redis.pipeline().hset(f"gmlaas:key:{account}", mapping=fields)
            await pipe.hset("gmlaas:keys", account[:ID_LENGTH], account).execute()
            await self.embedded.save()
        return self._usage(account, fields)

    async def usage(self, account: str) -> Usage | None:
        with reachable(self._redis):
            async with asyncio.timeout(self._seconds):  # the wait for the call before counts too
                fields = await self._lookups.submit(account)
        return self._usage(account, fields) if fields else None

    async def reports(self) -> list[KeyReport]:
        """Every key, as only the operator may see it."""
        await self.altered.flush()
        by_key = defaultdict(list)
        for suspicion in await self.suspicions():
            by_key[suspicion.key_id].append(suspicion)
        with reachable(self._redis):
            accounts = await self._redis.hvals("gmlaas:keys")
            found = await self._run_lookups(accounts)
        reports = []
        for account, fields in zip(accounts, found, strict=True):
            usage, altered = self._usage(account, fields), int(fields.get("altered", 0))
            reports.append(KeyReport(**dict(usage), altered=altered, suspicions=by_key[usage.id]))
        return sorted(reports, key=lambda report: (report.name, report.id))

    async def revoke(self, key_id: str) -> Usage:
        return await self._update(key_id, {"revoked": 1})

    async def reset(self, key_id: str) -> Usage:
        await self.altered.flush()
        zeroed = "queries", "requests", "throttled", "altered", "stamp"
        return await self._update(key_id, dict.fromkeys(zeroed, 0))

    async def suspicions(self) -> list[Suspicion]:
        """Each key's standing with each defense that has judged it, the most suspect first."""
        with reachable(self._redis):
            return await self._suspicions.read(self._trackings)

    async def clear(self, key_id: str) -> Usage:
        """Forget a key's flags and evidence, and the records that its answers depend on."""
        names = ["standing"]
        for tracking in self._trackings:
            names.append(f"seen:{tracking.scope}")
            names += [
                f"records:{tracking.scope}:{name}" for name, on in tracking.shelves.items() if on.recalled
            ]
        with reachable(self._redis):
            key = f"gmlaas:key:{(account := await self._account(key_id))}"
            pipe = self._redis.pipeline().unlink(*(f"{key}:{name}" for name in names))
            for tracking in self._trackings:
                pipe.zrem(f"gmlaas:model:{tracking.scope}:suspects", key)
            *_, fields = await pipe.hgetall(key).execute()
            await self.embedded.save()
        return self._usage(account, fields)

    async def records(self, key_id: str, scope: str, defense: str, mark: str = "+inf") -> list[bytes]:
        """A defense's records of a key, oldest first, up to a receipt's mark."""
        with reachable(self._redis):
            shelf = f"gmlaas:key:{await self._account(key_id)}:records:{scope}:{defense}"
            return list(map(base64.b64decode, await self._redis.zrangebyscore(shelf, 0, mark)))

    async def charge(self, charge: Charge) -> Receipt:
        if self.embedded.failure:  # a restart would forget the charge
            raise unavailable(self._redis, self.embedded.failure)
        try:
            if self._checks:
                await self._checks.eviction()
            return await self._meter.charge(charge)
        except (RedisError, OSError) as error:
            raise unavailable(self._redis, error) from error

    async def refund(self, charge: Charge) -> None:
        with reachable(self._redis):
            key = f"gmlaas:key:{charge.account}"
            await self._redis.eval(lua("refund.lua"), 1, key, charge.rows, charge.receipt_name)

    async def _check(self) -> None:
        """Whether a charge would succeed. PING also works on a full, read-only or restricted Redis."""
        await self._write_meta()
        if self._checks:
            await self._checks.eviction(now=True)
            await self._checks.commands(
                with_evidence=any(each.watch or each.shelves for each in self._trackings)
            )
            await self._meter.charge(Charge("nobody", 1, trial=True))
        elif self.embedded.failure:
            await self.embedded.save()

    async def _run_lookups(self, accounts: list[str]) -> list[dict[str, str]]:
        """Concurrent lookups share one call, so no flood of keys can use up the connections."""
        distinct, pipe = list(set(accounts)), self._redis.pipeline(transaction=False)
        for account in distinct:
            pipe.hgetall(f"gmlaas:key:{account}")
        found = dict(zip(distinct, await pipe.execute(), strict=True))
        return [found[account] for account in accounts]

    async def _write_meta(self) -> None:
        """Changes nothing, unless Redis is new or has come back empty."""
        pipe = self._redis.pipeline(transaction=False)
        for field, value in self._meta.items():
            pipe.hsetnx(META, field, value)
        # The pipeline's own error would quote the command, and so the secret.
        for reply in await pipe.execute(raise_on_error=False):
            if isinstance(reply, RedisError):
                raise reply

    async def _format(self) -> int:
        found = int(await self._redis.hget(META, "format") or FORMAT)
        if found > FORMAT:
            raise BadFolder(f"the store holds state in format {found}, which needs a newer gmlaas")
        return found

    async def _update(self, key_id: str, changes: dict[str, int]) -> Usage:
        with reachable(self._redis):
            name = f"gmlaas:key:{(account := await self._account(key_id))}"
            _, fields = await self._redis.pipeline().hset(name, mapping=changes).hgetall(name).execute()
            await self.embedded.save()
        return self._usage(account, fields)

    async def _account(self, key_id: str) -> str:
        account: str | None = await self._redis.hget("gmlaas:keys", key_id)
        if account is None:
            raise NotFound("no key has this id; `gmlaas keys list` shows them")
        return account

    def _usage(self, account: str, fields: dict[str, Any]) -> Usage:
        limits = {name: float(fields.get(name, default)) for name, default in self._defaults.items()}
        if self._burst and limits["rate"] != OFF:
            limits["burst"] = self._burst
        shown: dict[str, Any] = {name: None if value == OFF else value for name, value in limits.items()}
        remaining = None if shown["budget"] is None else max(0, shown["budget"] - int(fields["queries"]))
        return Usage.model_validate({**fields, **shown, "id": account[:ID_LENGTH], "remaining": remaining})


@contextmanager
def _starting() -> Iterator[None]:
    """Before any client is served, the operator is told the cause."""
    try:
        yield
    except (RedisError, OSError) as error:
        raise ServerError(f"cannot use Redis: {error}") from None


def _rate_fields(rate: Rate | None) -> dict[str, float]:
    return {"rate": rate.per_second if rate else OFF, "burst": rate.burst if rate else OFF}
