"""The items that tracing defenses keep of each key: a bounded sample, which expires. See also `kept.lua`."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from redis.client import NEVER_DECODE
from redis.exceptions import RedisError

from gmlaas_server.metering.items import Item
from gmlaas_server.stores.redisclient import lua

ID_BYTES = 6  # so that an id is exact as a Redis score
NO_CEILING = 256**ID_BYTES
WRITE_SECONDS = 0.02  # items gather for so long, and then share one call
MAX_REMEMBERED = 100_000  # ids
# Of a key's bytes. Ids on the hosted graph have a sample of their own, so junk features cannot displace them.
HOSTED_SHARE = 1 / 8


class Sample(NamedTuple):
    """Where one key's items go, for one model and defense."""

    key_id: str
    name: str  # in Redis
    other: str  # likewise, the key's other sample. An item has one coin, by id or with features.
    limit: int  # bytes
    seconds: float  # for which an item is kept

    @classmethod
    def of(cls, key_id: str, scope: str, defense: str, hosted: bool, limit: int, seconds: float) -> "Sample":
        by_id, sent = f"{_index(key_id)}:{scope}:hosted:{defense}", f"{_index(key_id)}:{scope}:sent:{defense}"
        if hosted:
            return cls(key_id, by_id, sent, int(limit * HOSTED_SHARE), seconds)
        return cls(key_id, sent, by_id, int(limit * (1 - HOSTED_SHARE)), seconds)


@dataclass
class Additions:
    records: dict[int, bytes] = field(default_factory=dict)  # by id
    ceiling: int = NO_CEILING  # the lowest id that was left out for lack of room


class KeptItems:
    """Writes in the background: a reply that waited for it would show the client which items are kept."""

    def __init__(self, redis: Any) -> None:
        self._redis = redis
        self._waiting: list[tuple[Sample, Additions]] = []
        self._writing = asyncio.Lock()
        self._task: asyncio.Task[None] | None = None
        # These two only save work. The script decides, and it never takes back what they hold.
        self._sent: set[tuple[str, int]] = set()
        self._ceilings: dict[str, int] = {}

    def wants(self, sample: Sample, item_id: int) -> bool:
        ceiling = self._ceilings.get(sample.name, NO_CEILING)
        return item_id < ceiling and (sample.key_id, item_id) not in self._sent

    def add(self, sample: Sample, additions: Additions) -> None:
        if len(self._sent) >= MAX_REMEMBERED:
            self._sent, self._ceilings = set(), {}
        self._sent.update((sample.key_id, item_id) for item_id in additions.records)
        self._waiting.append((sample, additions))
        if self._task is None:
            self._task = asyncio.create_task(self._write_soon())

    async def flush(self) -> None:
        """Wait until all that was added is in the store, or Redis has failed."""
        if self._task is not None:
            self._task.cancel()
            self._task = None
        async with self._writing:
            batch, self._waiting = self._waiting, []
            try:
                await self._write(batch)
            except (RedisError, OSError):  # the next `add` or `flush` tries again
                self._waiting = batch + self._waiting

    async def read(self, key_id: str, scope: str) -> dict[str, list[Item]]:
        """A key's items on one model, by defense."""
        await self.flush()
        found: defaultdict[str, list[Item]] = defaultdict(list)
        for sample in sorted(await self._redis.smembers(_index(key_id))):
            _, _, _, own_scope, _, defense = sample.split(":", 5)
            if own_scope == scope and (live := await self._redis.zrange(f"{sample}:live", 0, -1)):
                records = await self._redis.execute_command(
                    "MGET", *_names(sample, live), **{NEVER_DECODE: []}
                )
                found[defense] += [Item.from_record(record) for record in records if record]
        return {defense: items for defense, items in found.items() if items}

    async def erase(self, key_id: str, account: str) -> None:
        """Delete a key's items on every model. `account` is the name in Redis of the key's own hash."""
        await self.flush()
        for sample in await self._redis.smembers(_index(key_id)):
            if live := await self._redis.zrange(f"{sample}:live", 0, -1):
                pipe = self._redis.pipeline().unlink(*_names(sample, live))
                await pipe.zadd(f"{sample}:live", dict.fromkeys(live, 0), xx=True).execute()  # as if expired
        async for name in self._redis.scan_iter(f"{account}:records:*:dawn", count=1000):  # from 0.1.0
            await self._redis.unlink(name)

    async def _write_soon(self) -> None:
        await asyncio.sleep(WRITE_SECONDS)
        self._task = None
        await self.flush()

    async def _write(self, batch: Sequence[tuple[Sample, Additions]]) -> None:
        merged: defaultdict[Sample, Additions] = defaultdict(Additions)
        for sample, additions in batch:
            for item_id, record in additions.records.items():
                merged[sample].records.setdefault(item_id, record)
            merged[sample].ceiling = min(merged[sample].ceiling, additions.ceiling)
        if not merged:
            return
        keys: list[str] = []
        arguments: list[int | bytes] = []
        for sample, additions in merged.items():
            keys += [_index(sample.key_id), sample.name, sample.other]
            arguments += [sample.limit, max(1, int(1000 * sample.seconds)), additions.ceiling]
            arguments += [
                len(additions.records),
                *(part for pair in additions.records.items() for part in pair),
            ]
        ceilings = await self._redis.eval(lua("kept.lua"), len(keys), *keys, *arguments)
        for sample, ceiling in zip(merged, ceilings, strict=True):
            self._ceilings[sample.name] = int(ceiling)


def _index(key_id: str) -> str:
    """The set of a key's samples."""
    return f"gmlaas:kept:{key_id}"


def _names(sample: str, live: Sequence[str]) -> list[str]:
    return [f"{sample}:{entry.split()[0]}" for entry in live]
