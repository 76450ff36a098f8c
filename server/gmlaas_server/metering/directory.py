"""Searching, sorting and counting keys, at a cost that does not grow with their number.

A process reads every key once, and from then on only those that the store lists as changed. It keeps a short
entry for each, and the latest few listings in order. This is not kept in the store, because a key's status
also depends on the server's settings and defenses.
"""

import asyncio
import heapq
import math
from bisect import bisect_left, insort
from collections import Counter
from typing import Any, NamedTuple, get_args

from gmlaas_server.metering.accounts import ACCOUNTS, CHANGED, USED, month_of
from gmlaas_server.metering.reports import Reports
from gmlaas_shared.protocol.keyreport import KeyPage, KeyReport, Order, Status

STATUSES: tuple[Status, ...] = get_args(Status)
URGENCY = "flagged", "spent", "expired", "active", "revoked"  # the order by status
UNMOVED_BY_USE = "name", "status", "created", "expires"
MAX_LISTINGS = 8
LATE_SECONDS = 1  # altered answers and some records are written just after their request


class Selection(NamedTuple):
    search: str = ""  # part of a name or an id, in any case
    status: Status | None = None
    sort: Order = "name"


class Entry(NamedTuple):
    account: str
    id: str
    name: str
    status: Status
    flagged_on: tuple[str, ...]  # models
    created: int
    last_used: int
    expires: float
    queries: int
    altered: int
    suspicion: tuple[float, float]  # its level, and when it was flagged
    hours: tuple[tuple[int, int, int], ...]  # the start, queries and refusals of each

    @classmethod
    def of(cls, account: str, key: KeyReport) -> "Entry":
        counts_as_flagged = key.flagged and not key.revoked
        return cls(
            account=account,
            id=key.id,
            name=key.name.casefold(),
            status=key.status,
            flagged_on=tuple({each.model for each in key.suspicions if each.flagged and counts_as_flagged}),
            created=key.created or 0,
            last_used=key.last_used or 0,
            expires=key.expires or math.inf,
            queries=key.queries,
            altered=key.altered,
            suspicion=max(((each.level, each.flagged_at or 0) for each in key.suspicions), default=(-1, 0)),
            hours=tuple((hour.start, hour.queries, sum(hour.refused.values())) for hour in key.hours),
        )


class Listing:
    """The entries that a selection holds, in its order."""

    def __init__(self, selection: Selection, entries: list[Entry], now: int) -> None:
        self._selection, self._search = selection, selection.search.casefold()
        self._day_ago = now // 3600 * 3600 - 24 * 3600
        self.rows = sorted(self._row(entry) for entry in entries if self._holds(entry))

    def replace(self, old: Entry | None, new: Entry) -> None:
        if old and self._holds(old):
            del self.rows[bisect_left(self.rows, self._row(old))]
        if self._holds(new):
            insort(self.rows, self._row(new))

    def _holds(self, entry: Entry) -> bool:
        is_found = self._search in entry.name or self._search in entry.id
        return is_found and self._selection.status in (None, entry.status)

    def _row(self, entry: Entry) -> tuple[Any, str, str]:
        match self._selection.sort:
            case "status":
                value = URGENCY.index(entry.status)
            case "recent":
                value = sum(queries for start, queries, _ in entry.hours if start > self._day_ago)
            case "refused":
                value = sum(refused for start, _, refused in entry.hours if start > self._day_ago)
            case field:
                value = getattr(entry, field)
        return value, entry.name, entry.account


class Directory:
    def __init__(self, redis: Any, reports: Reports) -> None:
        self._redis, self._reports = redis, reports
        self._lock = asyncio.Lock()
        self._now = 0
        self._forget()

    async def page(self, selection: Selection, descending: bool, offset: int, limit: int | None) -> KeyPage:
        await self._catch_up(with_use=selection.sort not in UNMOVED_BY_USE)
        rows = self._listing(selection).rows
        places = range(len(rows))[:: -1 if descending else 1][offset:][:limit]
        return await self._page([rows[place][-1] for place in places], len(rows))

    async def page_of(self, accounts: list[str]) -> KeyPage:
        await self._catch_up(with_use=False)
        return await self._page(accounts, len(accounts))

    async def flagged(self) -> Counter[str]:
        """How many keys are flagged on each model."""
        await self._catch_up(with_use=False)
        return self._flagged

    async def _page(self, accounts: list[str], total: int) -> KeyPage:
        counts = {status: self._counts[status] for status in STATUSES}
        keys = [key async for _, key in self._reports.read(accounts)]
        return KeyPage(keys=keys, total=total, counts=counts, now=self._now)

    def _forget(self) -> None:
        self._entries: dict[str, Entry] = {}
        self._listings: dict[Selection, Listing] = {}  # the least recently used first
        self._counts: Counter[Status] = Counter()
        self._flagged: Counter[str] = Counter()
        self._expiries: list[tuple[float, str]] = []  # a heap
        self._read_at: dict[str, int] = {}  # when USED and CHANGED last were

    def _listing(self, selection: Selection) -> Listing:
        listing = self._listings.pop(selection, None) or Listing(
            selection, [*self._entries.values()], self._now
        )
        if len(self._listings) >= MAX_LISTINGS:
            del self._listings[next(iter(self._listings))]
        self._listings[selection] = listing
        return listing

    async def _catch_up(self, *, with_use: bool) -> None:
        # A defense that assesses its records can flag a key at any request, and the store cannot tell.
        with_use = with_use or any(tracking.assessors for tracking in self._reports.trackings)
        async with self._lock:
            (now, _), size = await self._redis.pipeline(transaction=False).time().hlen(ACCOUNTS).execute()
            # Budgets renew, the clock was set back, or Redis has lost keys.
            if month_of(now) != month_of(self._now) or now < self._now or size < len(self._entries):
                self._forget()
            if now // 3600 != self._now // 3600:
                self._listings.clear()
            self._now = now
            try:
                if self._read_at:
                    await self._read_changes([CHANGED, USED] if with_use else [CHANGED])
                else:
                    self._read_at = dict.fromkeys([CHANGED, USED], now)
                if size > len(self._entries):
                    await self._read([*set(await self._redis.hvals(ACCOUNTS)) - self._entries.keys()])
            except BaseException:  # some changes would be missed
                self._forget()
                raise

    async def _read_changes(self, lists: list[str]) -> None:
        changed = set()
        for name in lists:
            changed.update(await self._redis.zrangebyscore(name, self._read_at[name] - LATE_SECONDS, "+inf"))
            self._read_at[name] = self._now
        while self._expiries and self._expiries[0][0] <= self._now:
            changed.add(heapq.heappop(self._expiries)[1])
        await self._read([*changed])

    async def _read(self, accounts: list[str]) -> None:
        async for account, key in self._reports.read(accounts):
            old, new = self._entries.get(account), Entry.of(account, key)
            self._entries[account] = new
            if old:
                self._counts[old.status] -= 1
                self._flagged.subtract(old.flagged_on)
            self._counts[new.status] += 1
            self._flagged.update(new.flagged_on)
            if key.expires and not (old and old.expires == new.expires):
                heapq.heappush(self._expiries, (new.expires, account))
            for listing in self._listings.values():
                listing.replace(old, new)
