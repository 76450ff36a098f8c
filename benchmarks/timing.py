"""One measurement: a server under wrk, or a model with no server."""

import subprocess
import tempfile
import time
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

import httpx
import numpy as np
import orjson
import torch

from benchmarks.peers import Endpoint
from gmlaas_shared.backbones import inputs_of
from gmlaas_shared.query import Query

SCRIPT = Path(__file__).with_name("wrk.lua")


@dataclass(frozen=True)
class Timing:
    requests: int
    seconds: float
    p50_ms: float
    p99_ms: float

    @property
    def per_second(self) -> float:
        return self.requests / self.seconds


def time_server(
    client: httpx.Client, endpoint: Endpoint, queries: list[Query], connections: int, seconds: int
) -> Timing:
    """Ends the benchmark unless every request succeeded and was charged."""
    before = endpoint.counted(client)
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, str(number)) for number in range(len(queries))]
        for file, query in zip(files, queries, strict=True):
            file.write_bytes(_raw(endpoint.request(query)))
        load = ["--threads=1", f"--connections={connections}", f"--duration={seconds}s", "--timeout=60s"]
        output = subprocess.check_output(["wrk", *load, "--script", SCRIPT, endpoint.url, "--", *files])
    figures = orjson.loads(output.splitlines()[-1])
    failed, timing = figures.pop("failed"), Timing(**figures)
    if failed or not timing.requests:
        raise SystemExit(f"{endpoint.name}: {failed} failures and {timing.requests} answers in {seconds} s")
    # This waits behind the requests that wrk abandoned, which would otherwise slow the next measurement.
    endpoint.labels(client, queries[0])
    if endpoint.counted(client) - before < timing.requests * queries[0].rows:
        raise SystemExit(f"{endpoint.name} answered queries that it did not count")
    return timing


@torch.inference_mode()
def time_model(model: torch.nn.Module, queries: list[Query], seconds: int) -> Timing:
    inputs, stamps = cycle([inputs_of(query) for query in queries]), [time.perf_counter()]
    while stamps[-1] - stamps[0] < seconds:
        model(**next(inputs))
        stamps.append(time.perf_counter())
    p50, p99 = np.percentile(np.diff(stamps), [50, 99]) * 1000
    return Timing(len(stamps) - 1, stamps[-1] - stamps[0], p50, p99)


def _raw(request: httpx.Request) -> bytes:
    lines = [f"POST {request.url.path} HTTP/1.1", *map(": ".join, request.headers.items()), "", ""]
    return "\r\n".join(lines).encode() + request.content
