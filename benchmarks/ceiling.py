"""The real metering script with no server in front: how often Redis can run it, and what it stores."""

import asyncio
import selectors
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import cycle
from typing import Any

import hiredis
import numpy as np
import redis
from redis.asyncio import ConnectionPool

from benchmarks.stack import HOST, RedisServer
from gmlaas_server.evidence import MEMORY, PRINTS, item_records
from gmlaas_server.metering.meter import SCRIPT, Charge, Meter, retry_mark
from gmlaas_server.metering.store import Store, account_of, new_key
from gmlaas_server.metering.tracking import Tracking
from gmlaas_server.settings import exact_settings

ROWS = 12
FILLING = MEMORY // (ROWS * PRINTS)  # requests whose fingerprints fill a key's memory
LIMIT = 10**9  # a rate and a burst that are checked, but refuse nothing
RECEIPTS = exact_settings().max_receipts


class _Recorder(Meter):
    """Keeps the bytes that a server would send, so that making them is no part of the timing."""

    def __init__(self, pool: ConnectionPool) -> None:
        super().__init__(pool, exact_settings(rate=f"{LIMIT}/s", budget=10**14))
        self.calls: list[bytes] = []

    async def _call(self, *command: Any) -> Any:
        self.calls.append(hiredis.pack_command(command))
        return []


class Driver:
    """Sends a round of charges under one new key. The round is so long that Redis has forgotten each
    receipt and fingerprint by the time it comes again."""

    def __init__(self, store: RedisServer, per_call: int, receipt: bool, tracking: Tracking | None) -> None:
        self._port, self._per_call, self._redis = store.port, per_call, redis.from_url(store.url)
        self._redis.script_load(SCRIPT)
        (self._account,) = asyncio.run(_add_keys(store, 1))
        count = 2 * RECEIPTS + 1024 if receipt else 2 * FILLING if tracking else 1024
        self._calls = cycle(
            asyncio.run(self._record(store, [*charges(self._account, count, receipt, tracking)]))
        )

    async def _record(self, store: RedisServer, all_charges: list[Charge]) -> list[bytes]:
        recorder = _Recorder(ConnectionPool.from_url(store.url))
        for start in range(0, len(all_charges) - self._per_call + 1, self._per_call):
            await recorder._run(all_charges[start : start + self._per_call])
        await recorder.close()
        return recorder.calls

    def charge_for(self, seconds: float, connections: int) -> tuple[int, float]:
        """Like a replica, each connection waits for its reply. Returns the charges made, and in what time."""
        before, calls = self._charged(), 0
        with ExitStack() as stack:
            selector, began = stack.enter_context(selectors.DefaultSelector()), time.perf_counter()
            for _ in range(connections):
                link = stack.enter_context(socket.create_connection((HOST, self._port)))
                selector.register(link, selectors.EVENT_READ, (link, hiredis.Reader()))
                link.sendall(next(self._calls))
            while selector.get_map():
                if not (ready := selector.select(30)):
                    raise SystemExit("Redis stopped answering")
                for link, reader in (key.data for key, _ in ready):
                    reader.feed(received := link.recv(2**16))
                    if received and reader.gets() is False:
                        continue
                    calls += 1
                    if time.perf_counter() - began < seconds:
                        link.sendall(next(self._calls))
                    else:
                        selector.unregister(link)
            elapsed = time.perf_counter() - began
        if (charged := self._charged() - before) != calls * self._per_call:
            raise SystemExit(f"{calls * self._per_call} charges were sent, but Redis counted {charged}")
        return charged, elapsed

    def _charged(self) -> int:
        return int(self._redis.hget(f"gmlaas:key:{self._account}", "requests") or 0)


def charges(account: str, count: int, receipt: bool, tracking: Tracking | None) -> Iterator[Charge]:
    """With a tracking, each has the evidence of `ROWS` new items that look real."""
    random, evidence = np.random.default_rng(0), b""
    for number in range(count):
        if tracking and tracking.watch:
            prints, log_e = random.integers(2**63, size=(ROWS, PRINTS), dtype="u8"), np.full(ROWS, -1.5)
            evidence = (
                tracking.header + item_records(prints, log_e, np.zeros(ROWS, np.int64), log_e).tobytes()
            )
        yield Charge(account, ROWS, retry_mark(str(number), "0" * 64) if receipt else "", evidence)


def _store(server: RedisServer) -> Store:
    return Store(exact_settings(redis=server.url, rate=f"{LIMIT}/s"))


async def _add_keys(server: RedisServer, count: int) -> list[str]:
    store, keys = _store(server), [new_key() for _ in range(count)]
    for key in keys:
        await store.add(key, "client")
    await store.close()
    return [*map(account_of, keys)]


async def bytes_per_item(server: RedisServer, tracking: Tracking) -> dict[str, int]:
    """How Redis's own count of its memory grows, in an empty Redis."""
    store, direct, used = _store(server), redis.from_url(server.url), 0

    async def growth(all_charges: list[Charge]) -> int:
        nonlocal used
        for start in range(0, len(all_charges), 64):
            await asyncio.gather(*map(store.charge, all_charges[start : start + 64]))
        before, used = used, int(direct.info("memory")["used_memory"])
        return used - before

    (account,) = await _add_keys(server, 1)
    await growth([Charge(account, ROWS)] * 64)
    keys, prints = 2000, FILLING * ROWS * PRINTS
    sizes = {
        "key": await growth([Charge(each, ROWS) for each in await _add_keys(server, keys)]) // keys,
        "receipt": await growth([*charges(account, 2 * RECEIPTS - 1, True, None)]) // (2 * RECEIPTS - 1),
        "fingerprint": await growth([*charges(account, FILLING, False, tracking)]) // prints,
    }
    await store.close()
    return sizes
