"""How far one Redis carries a fleet: real replicas behind nginx, the script's ceiling, and a soak."""

import asyncio
import os
import secrets
import shutil
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Annotated, Any

import numpy as np
import psutil
import redis
import torch
import typer
from typer import Option

import gmlaas
from benchmarks.ceiling import FILLING, LIMIT, RECEIPTS, ROWS, Driver, bytes_per_item
from benchmarks.endpoints import Endpoint
from benchmarks.processes import Processes, serving
from benchmarks.results import machine
from benchmarks.stack import HOST, ROOT, RedisServer, compose_settings, free_port, nginx
from benchmarks.timing import time_server
from benchmarks.wires import BINARY, Message
from gmlaas_server.evidence import MEMORY
from gmlaas_server.inference.hosted import HostedModel
from gmlaas_server.metering.tracking import Tracking
from gmlaas_server.settings import exact_settings
from gmlaas_shared.datasets import stored_dataset
from gmlaas_shared.query import Query
from gmlaas_shared.storage.folders import write_json

CONNECTIONS, BATCH = 32, 16
KINDS = {"plain": (False, False), "receipt": (True, False), "evidence": (False, True), "both": (True, True)}
# A flagged key's evidence is no longer added up, so flagging is made as unlikely as it can be.
GUARD = {"GMLAAS_DEFENSE": "guard", "GMLAAS_DEFENSES": '{"guard": {"slack": 1e6, "false_alarm": 1e-12}}'}
Figures = dict[str, float]


def _with_retry_key(query: Query) -> Message:
    body, headers = BINARY.request(query)
    return body, headers | {"idempotency-key": secrets.token_hex(8)}  # wrk.lua numbers it


def honest_queries(victim: Path) -> list[Query]:
    """Rings of real rows, with such noise and gaps that most count as new, and still pass for real."""
    real, random = stored_dataset(victim).x.numpy(), np.random.default_rng(0)
    ring = np.stack([np.arange(ROWS), np.roll(np.arange(ROWS), 1)])
    rows = real[random.integers(len(real), size=(3 * FILLING, ROWS))]
    rows = rows * random.lognormal(0, 0.4, rows.shape) * (random.random(rows.shape) > 0.25)
    return [Query(x=x, edge_index=np.hstack([ring, ring[::-1]])) for x in rows.astype("f4")]


class Fleet:
    """Real replicas behind nginx."""

    def __init__(
        self, url: str, processes: Processes, store: RedisServer, admin_key_file: Path, queries: list[Query]
    ) -> None:
        self._url, self._processes, self._redis = url, processes, redis.from_url(store.url)
        self._admin_key_file, self._queries = admin_key_file, queries

    def measure(self, seconds: int, receipt: bool, guard: bool) -> Figures:
        with gmlaas.Keys(self._url, admin_key_file=self._admin_key_file) as keys:
            key, usage = keys.create(name := secrets.token_hex(4)), f"{self._url}/v1/usage"
            url = f"{self._url}/v2/models/digits/infer"
            endpoint = Endpoint("gmlaas", url, BINARY, self._processes, key=key, usage_url=usage)
            if receipt:
                endpoint = replace(endpoint, wire=BINARY._replace(request=_with_retry_key))
            before = use_of(self._redis)
            timing = time_server(endpoint, self._queries[: None if guard else 32], CONNECTIONS, seconds)
            after, report = use_of(self._redis), keys.show(name)
        if any(each.flagged for each in report.suspicions):
            raise SystemExit("the key was flagged, and a flagged key's evidence is no longer added up")
        return {
            "per_second": timing.per_second,
            "replica_cpu_us": 1000 * timing.cpu_ms,
            "redis_cpu_us": 1e6 * (after["cpu"] - before["cpu"]) / report.requests,
            "charges_per_call": report.requests / (after["calls"] - before["calls"]),
            "new_items": sum(each.items for each in report.suspicions) / report.requests,
        }

    def soak(self, seconds: int) -> list[Figures]:
        """The peaks in each sixth of the time, under one key that leaves receipts and evidence."""
        samples, start = [], use_of(self._redis)
        with ThreadPoolExecutor(1) as pool:
            load = pool.submit(self.measure, seconds, receipt=True, guard=True)
            while not load.done():
                now, sizes = use_of(self._redis), [each.memory_info().rss for each in self._processes]
                samples.append([now["charges"] - start["charges"], now["keys"], now["bytes"], max(sizes)])
                time.sleep(0.1)
            load.result()
        names = "requests", "redis_keys", "redis_bytes", "replica_bytes"
        parts = np.array_split([sample for sample in samples if sample[0]], 6)
        return [dict(zip(names, part.max(0).tolist(), strict=True)) for part in parts]


def use_of(direct: Any) -> Figures:
    info = direct.info("all")
    return {
        "cpu": info["used_cpu_sys"] + info["used_cpu_user"],
        "calls": info.get("cmdstat_evalsha", {}).get("calls", 0),
        "charges": info.get("cmdstat_hmget", {}).get("calls", 0),  # each reads its account once
        "keys": direct.dbsize(),
        "bytes": info["used_memory"],
    }


@contextmanager
def fleets(victim: Path, store: RedisServer, folder: Path, **policy: str) -> Iterator[dict[int, Fleet]]:
    """Of one replica and of two."""
    admin_key_file, ports, pids = folder / "admin.key", [free_port(), free_port()], []
    limits = ["--rate", f"{LIMIT}/s", "--budget", str(10**14), "--admin-key-file", str(admin_key_file)]
    command = [sys.executable, "-m", "gmlaas", "serve", "--model", str(victim), "--redis", store.url, *limits]
    urls, found = [f"http://{HOST}:{port}" for port in ports], {}
    with ExitStack() as stack:
        for count, port in enumerate(ports, 1):
            (own := folder / str(port)).mkdir()
            flags, probe = ["--device", "cpu", "--port", str(port)], f"{urls[count - 1]}/v2/health/ready"
            pids.append(stack.enter_context(serving([*command, *flags], probe, own, **policy)))
            url = stack.enter_context(nginx(own / "nginx", urls[:count]))
            found[count] = Fleet(url, Processes(*pids), store, admin_key_file, honest_queries(victim))
        yield found


def ceilings(store: RedisServer, tracking: Tracking, seconds: int, rounds: int) -> dict[str, Figures]:
    direct, found = redis.from_url(store.url), defaultdict(list)
    drivers = {
        f"{kind}, {per_call}": Driver(store, per_call, receipt, tracking if guard else None)
        for kind, (receipt, guard) in KINDS.items()
        for per_call in (1, BATCH)
    }
    for name, driver in [*drivers.items()] * rounds:
        before = use_of(direct)["cpu"]
        charged, elapsed = driver.charge_for(seconds, CONNECTIONS)
        found[name].append(
            {"per_second": charged / elapsed, "busy": (use_of(direct)["cpu"] - before) / elapsed}
        )
    return _medians(found)


def _medians(rounds: dict[str, list[Figures]]) -> dict[str, Figures]:
    return {
        name: {figure: round(median(each[figure] for each in found), 2) for figure in found[0]}
        for name, found in rounds.items()
    }


def _others_cpu_seconds() -> float:
    """The machine's, less this process's and its ended children's."""
    everyone = psutil.cpu_times()
    return float(everyone.user + everyone.nice + everyone.system + everyone.softirq) - sum(os.times()[:4])


def main(
    seconds: Annotated[int, Option(min=1, help="For each measurement.")] = 1,
    rounds: Annotated[int, Option(min=1)] = 3,
    soak: Annotated[int, Option(min=1, help="Seconds.")] = 60,
    out: Path = ROOT / "experiments/results/fleet/fleet.json",
) -> None:
    """Needs redis-server, nginx and wrk. Redis writes to TMPDIR, which should be a real disk."""
    if missing := [program for program in ("redis-server", "nginx", "wrk") if not shutil.which(program)]:
        raise SystemExit(f"the benchmark needs {' and '.join(missing)} on PATH")
    torch.set_num_threads(1)
    method = {"seconds": seconds, "rounds": rounds, "soak_seconds": soak, "connections": CONNECTIONS}
    results: dict[str, Any] = {"format": 1, "machine": machine(), **method, "batch": BATCH}
    results |= {"max_receipts": RECEIPTS, "max_fingerprints": MEMORY, "replicas": {}, "ceiling": {}}
    began, others = time.monotonic(), _others_cpu_seconds()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        gmlaas.train(out=(victim := folder / "digits"), device="cpu")
        gmlaas.defend(victim, "guard", device="cpu")
        tracking = HostedModel(victim, exact_settings(device="cpu", defense=["guard"])).tracking
        store = stack.enter_context(RedisServer(folder / "redis"))
        results["redis"] = redis.from_url(store.url).info()["redis_version"]
        results["bytes"] = asyncio.run(bytes_per_item(store, tracking))
        plain, watched = (stack.enter_context(fleets(victim, store, folder, **on)) for on in ({}, GUARD))

        def empty_redis(*flags: str) -> None:
            store.kill()
            shutil.rmtree(store.folder)
            store.start(*flags)

        for persistence, flags in {"default": [], "compose": compose_settings()}.items():
            print(f"{persistence} persistence", file=sys.stderr)
            empty_redis(*flags)
            timed = defaultdict(list)
            for kind, count in [*((kind, 1) for kind in KINDS), ("plain", 2), ("both", 2)] * rounds:
                receipt, guard = KINDS[kind]
                fleet = (watched if guard else plain)[count]
                timed[f"{kind}, {count}"].append(fleet.measure(seconds, receipt, guard))
            results["replicas"][persistence] = _medians(timed)
            results["ceiling"][persistence] = ceilings(store, tracking, seconds, rounds)
        print("soak", file=sys.stderr)
        empty_redis(*compose_settings())
        results["soak"] = watched[2].soak(soak)
    results["other_cores"] = round((_others_cpu_seconds() - others) / (time.monotonic() - began), 2)
    out.parent.mkdir(parents=True, exist_ok=True)
    write_json(out, results)
    print(f"Saved to {out}. `python -m experiments.tables` fills docs/results/performance.md from it.")


if __name__ == "__main__":
    typer.run(main)
