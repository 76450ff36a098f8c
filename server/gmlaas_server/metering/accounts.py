"""A key's account: a hash in the store, named by the SHA-256 of the key's first secret.

Its fields:
    name, revoked, created, expires, models, trusted
    rate, burst, own_burst, budget, monthly: its own limits; without one it follows the server's
    secret: the SHA-256 of its present secret, once it has been rotated
    queries, requests, throttled, altered: counts since the last reset
    tokens, stamp, work, work_stamp: what was left of its rate and of its limit on work, and when
    used: when a request was last accepted
    wanted: the rows of a request that the budget has refused since then
    month:YYYY-MM, hour:N, hour:N:REASON: its queries in a month and in an hour, and an hour's refusals
"""

import asyncio
import hashlib
import secrets
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

from gmlaas_server.limits import OFF, Budget, Rate, parse_rate
from gmlaas_server.settings import Settings
from gmlaas_shared.protocol.keyreport import Hour, KeyLimits, KeyReport, KeyUsage, Status
from gmlaas_shared.protocol.suspicion import Suspicion

KEY_PREFIX = "gml_"
ID_LENGTH = 12
HOURS = 24  # for which use and refusals are kept by the hour

ACCOUNTS = "gmlaas:keys"  # by id
ROTATED = "gmlaas:rotated"  # accounts, by the hash of each later secret
# Accounts, by the second of their latest request, and of the latest change that may alter their status.
USED, CHANGED = "gmlaas:used", "gmlaas:changed"


def new_key() -> str:
    return KEY_PREFIX + secrets.token_urlsafe(32)


def account_of(key: str) -> str:
    """Only this hash is stored. Keys are 256 random bits, so a slow hash would add nothing.

    It names the account of a new key. After a rotation, the store leads from it to the account.
    """
    return hashlib.sha256(key.encode()).hexdigest()


def month_of(time: int) -> str:
    return f"{datetime.fromtimestamp(time, UTC):%Y-%m}"


def next_month(time: int) -> int:
    first = datetime.fromtimestamp(time, UTC).replace(day=1, hour=0, minute=0, second=0)
    return int((first + timedelta(days=31)).replace(day=1).timestamp())


@dataclass(frozen=True)
class Account:
    """As it was at `now`, on a server with these settings. It follows the rules of meter.lua."""

    name: str  # in the store
    fields: Mapping[str, str]
    now: int
    settings: Settings

    @property
    def id(self) -> str:
        return self.name[:ID_LENGTH]

    @property
    def expired(self) -> bool:
        return "expires" in self.fields and int(self.fields["expires"]) <= self.now

    @property
    def models(self) -> list[str] | None:
        return self.fields["models"].split(",") if "models" in self.fields else None

    def opens_with(self, key_hash: str) -> bool:
        return self.fields["revoked"] == "0" and self.fields.get("secret", self.name) == key_hash

    def usage(self) -> KeyUsage:
        fields, rate, budget = self.fields, self._rate(), self._budget()
        months = {
            field.removeprefix("month:"): int(count)
            for field, count in sorted(fields.items())
            if field.startswith("month:")
        }
        spent = int(fields["queries"])
        if budget.monthly:  # `queries` is the smaller after a reset in this month
            spent = min(spent, months.get(month_of(self.now), 0))
        worked_out = {
            "id": self.id,
            "budget": budget.queries,
            "remaining": None if budget.queries is None else max(0, budget.queries - spent),
            "renews": next_month(self.now) if budget.monthly else None,
            "rate": rate and rate.per_second,
            "burst": rate and (fields.get("own_burst") or self.settings.burst or rate.burst),
            "models": self.models,
            "months": months,
        }
        return KeyUsage.model_validate({**fields, **worked_out})

    def report(self, suspicions: list[Suspicion]) -> KeyReport:
        fields, usage, rate = self.fields, self.usage(), self._rate()
        own = {"budget": "budget", "rate": "rate", "burst": "own_burst"}
        limits = KeyLimits(
            budget=self._budget().text,
            rate=rate.text if rate else "off",
            burst=usage.burst,
            own=[limit for limit, field in own.items() if field in fields],
        )
        others = {
            "status": self._status(usage, suspicions),
            "limits": limits,
            "trusted": "trusted" in fields,
            "created": fields.get("created"),
            "last_used": fields.get("used"),
            "hours": self._hours(),
            "altered": fields.get("altered", 0),
            "suspicions": suspicions,
        }
        return KeyReport.model_validate(vars(usage) | others)

    def _rate(self) -> Rate | None:
        if "rate" not in self.fields:
            return parse_rate(self.settings.rate)
        own = Rate(float(self.fields["rate"]), int(self.fields["burst"]))
        return None if own.per_second == OFF else own

    def _budget(self) -> Budget:
        if "budget" not in self.fields:
            return self.settings.key_budget
        queries = int(self.fields["budget"])
        return Budget(None if queries == OFF else queries, self.fields.get("monthly") == "1")

    def _status(self, usage: KeyUsage, suspicions: list[Suspicion]) -> Status:
        if usage.revoked:
            return "revoked"
        if self.expired:
            return "expired"
        if "trusted" not in self.fields and any(each.flagged for each in suspicions):
            return "flagged"
        # A few queries may be left that are too few for what the client sends.
        if usage.remaining is not None and usage.remaining < int(self.fields.get("wanted", 1)):
            return "spent"
        return "active"

    def _hours(self) -> list[Hour]:
        queries: dict[int, int] = {}
        refused: dict[int, dict[str, int]] = defaultdict(dict)
        for field, count in self.fields.items():
            match field.split(":"):
                case ["hour", hour]:
                    queries[int(hour)] = int(count)
                case ["hour", hour, reason]:
                    refused[int(hour)][reason] = int(count)
        return [
            Hour(start=3600 * hour, queries=queries.get(hour, 0), refused=refused[hour])
            for hour in sorted({*queries, *refused})
            if hour > self.now // 3600 - HOURS
        ]


async def read_accounts(redis: Any, names: Sequence[str], settings: Settings) -> list[Account]:
    """Those of them that exist."""
    pipe = redis.pipeline(transaction=False).time()
    for name in names:
        pipe.hgetall(f"gmlaas:key:{name}")
    (now, _), *found = await pipe.execute()
    await asyncio.sleep(0)  # the embedded store answers without giving other requests a turn
    return [Account(name, fields, now, settings) for name, fields in zip(names, found, strict=True) if fields]
