"""The programs that send load: wrk for HTTP/1.1 and h2load for gRPC. Both are one thread of C or C++."""

import re
import subprocess
from pathlib import Path
from typing import NamedTuple

import httpx
import numpy as np
import orjson

from benchmarks.endpoints import Endpoint, header_flags
from gmlaas_shared.query import Query

SCRIPT = Path(__file__).with_name("wrk.lua")


class Sent(NamedTuple):
    requests: int
    seconds: float
    p50_ms: float
    p99_ms: float
    failed: int


def wrk(endpoint: Endpoint, queries: list[Query], connections: int, seconds: int, folder: Path) -> Sent:
    files = [folder / str(number) for number in range(len(queries))]
    for file, query in zip(files, queries, strict=True):
        file.write_bytes(_raw(request := endpoint.request(query)))
    load = ["--threads=1", f"--connections={connections}", f"--duration={seconds}s", "--timeout=60s"]
    output = subprocess.check_output(["wrk", *load, "--script", SCRIPT, str(request.url), "--", *files])
    return Sent(**orjson.loads(output.splitlines()[-1]))


def h2load(endpoint: Endpoint, queries: list[Query], connections: int, seconds: int, folder: Path) -> Sent:
    """It can send only one body, so that is the query of median size."""
    query = sorted(queries, key=lambda each: each.edges.size)[len(queries) // 2]
    request, reply = endpoint.request(query), endpoint.send(query).content
    (body := folder / "body").write_bytes(request.content)
    load = [f"--clients={connections}", f"--duration={seconds}", f"--log-file={folder / 'log'}"]
    command = ["h2load", *load, f"--data={body}", *header_flags(request.headers), endpoint.url]
    output = subprocess.check_output(command, text=True)
    latencies = np.array([int(line.split()[2]) for line in (folder / "log").read_text().splitlines()]) / 1e3
    if not len(latencies):
        return Sent(0, seconds, 0, 0, 0)
    # A failed call has HTTP status 200 too, but no message. So successes are counted by the bytes received.
    received = int(re.findall(r"\((\d+)\) data", output)[0])
    failed = max(0, len(latencies) - (received // len(reply) if reply else 0))
    # wrk counts a slow answer again for each request that it held up. The same is done here.
    interval = 1e3 * seconds * connections / len(latencies)
    held_up = [
        np.arange(slow - interval, interval, -interval) for slow in latencies[latencies > 2 * interval]
    ]
    p50, p99 = np.percentile(np.concatenate([latencies, *held_up]), [50, 99])
    return Sent(len(latencies), seconds, float(p50), float(p99), failed)


def _raw(request: httpx.Request) -> bytes:
    lines = [f"POST {request.url.path} HTTP/1.1", *map(": ".join, request.headers.items()), "", ""]
    return "\r\n".join(lines).encode() + request.content
