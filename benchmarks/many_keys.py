"""The server's CPU time for the operator's requests, by the number of keys.

python -m benchmarks.many_keys MODEL_DIR [--keys 100 10000] [--defense guard]
"""

import argparse
import asyncio
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import httpx

from benchmarks.stack import RedisServer
from gmlaas_server.http.app import create_app
from gmlaas_server.metering.accounts import account_of, new_key
from gmlaas_server.metering.meter import Charge
from gmlaas_server.service import Service
from gmlaas_server.settings import exact_settings

ROWS = 50  # of a page
ROUNDS = 15


async def measure(count: int, **policy: Any) -> dict[str, float]:
    """Milliseconds, with the client's small part. Every key has been used, and 20 stay in use."""
    service = Service(exact_settings(device="cpu", **policy))
    await service.open()
    keys = [new_key() for _ in range(count)]
    ids = [(await service.store.add(key, f"customer {number}")).id for number, key in enumerate(keys)]
    for key in keys:
        await service.store.charge(Charge(account_of(key), 1))
    await asyncio.sleep(3)  # or the newest keys would still count as changed
    transport = httpx.ASGITransport(create_app(service, "admin"))
    client = httpx.AsyncClient(transport=transport, headers={"Authorization": "Bearer admin"})

    async def cost(path: str) -> float:
        for key in keys[:20]:
            await service.store.charge(Charge(account_of(key), 1))
        began = time.process_time()
        (await client.get(f"http://server{path}")).raise_for_status()
        return 1000 * (time.process_time() - began)

    costs = {"first request": await cost("/metrics")}
    for name, path in {
        "scrape": "/metrics",
        "poll": f"/admin/keys?ids={','.join(ids[:ROWS])}",
        "sorted page": f"/admin/keys?sort=recent&order=desc&limit={ROWS}",
    }.items():
        costs[name] = median([await cost(path) for _ in range(ROUNDS)])
    costs["new search"] = median([await cost(f"/admin/keys?search=r {i}&limit=10") for i in range(1, 10)])
    await service.close()
    return costs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--keys", type=int, nargs="+", default=[100, 10_000])
    parser.add_argument("--defense", action="append", default=[])
    given = parser.parse_args()
    for count in given.keys:
        with (
            tempfile.TemporaryDirectory() as folder,
            RedisServer(Path(folder, "redis"), "--save", "") as redis,
        ):
            for store, url in {"Redis": redis.url, "embedded": None}.items():
                costs = asyncio.run(measure(count, model=[given.model], defense=given.defense, redis=url))
                shown = ", ".join(f"{name} {cost:.1f} ms" for name, cost in costs.items())
                print(f"{count} keys, {store}: {shown}", flush=True)


if __name__ == "__main__":
    main()
