"""One measurement: a server under load, or a model with no server."""

import math
import resource
import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.endpoints import Endpoint, Load
from benchmarks.generators import h2load, wrk
from benchmarks.results import Results, Timing
from gmlaas_shared.query import Query

LONGEST = 30  # seconds for one measurement


def require(*programs: str) -> None:
    if missing := [program for program in programs if not shutil.which(program)]:
        raise SystemExit(f"the benchmark needs {' and '.join(missing)} on PATH")


def check_labels(endpoint: Endpoint, queries: list[Query], expected: list[list[int]]) -> None:
    """All are sent at once, so that batching is checked too. This is also the warm-up."""
    with endpoint.processes.awake(), ThreadPoolExecutor(len(queries)) as pool:
        if list(pool.map(endpoint.labels, queries)) != expected:
            raise SystemExit(f"{endpoint.name} does not give the labels of the plain PyG model")


def record(results: Results, endpoint: Endpoint, load: Load, queries: list[Query], answers: int = 10) -> None:
    """Add a round to the endpoint's cell, as long as its last one had to be."""
    cell = results.cell(*load, endpoint.name, endpoint.setup)
    seconds = int(cell.rounds[-1].seconds) if cell.rounds else results.seconds
    cell.rounds.append(time_server(endpoint, queries, load.connections, seconds, answers))


def time_server(
    endpoint: Endpoint, queries: list[Query], connections: int, seconds: int, answers: int = 10
) -> Timing:
    """Ends the benchmark unless every request succeeded and was charged.

    Each connection's last request is dropped, so a slow server is timed until each has had `answers`.
    """
    wanted = answers * connections
    with endpoint.processes.awake():
        while (timing := _time_once(endpoint, queries, connections, seconds)).requests < wanted:
            if seconds >= LONGEST:
                raise SystemExit(f"{endpoint.name} gave {timing.requests} answers in {seconds} s")
            enough = 1.2 * seconds * wanted / (timing.requests + connections / 2)
            seconds = min(LONGEST, max(seconds + 1, math.ceil(enough)))
    return timing


def _time_once(endpoint: Endpoint, queries: list[Query], connections: int, seconds: int) -> Timing:
    counted = endpoint.counted() if endpoint.usage_url else None
    server, generator = endpoint.processes.cpu_seconds(), _children_seconds()
    with tempfile.TemporaryDirectory() as folder:
        sent = (h2load if endpoint.wire.grpc else wrk)(endpoint, queries, connections, seconds, Path(folder))
        server, generator = endpoint.processes.cpu_seconds() - server, _children_seconds() - generator
    if sent.failed:
        raise SystemExit(f"{endpoint.name}: {sent.failed} failures among {sent.requests} answers")
    # This waits behind the abandoned requests, which would otherwise slow the next measurement.
    endpoint.send(queries[0])
    if counted is not None:
        charged = (endpoint.counted() - counted) / queries[0].rows - 1
        # Requests that were abandoned, in this measurement or the last, may be charged too.
        if not sent.requests <= charged <= 1.1 * sent.requests + 2 * connections:
            raise SystemExit(f"{endpoint.name} gave {sent.requests} answers, but charged for {charged:g}")
    return Timing(
        requests=sent.requests,
        seconds=sent.seconds,
        p50_ms=sent.p50_ms,
        p99_ms=sent.p99_ms,
        cpu_seconds=server,
        generator_seconds=generator,
    )


@torch.inference_mode()
def time_model(call: Callable[[Any], object], inputs: Sequence[Any], seconds: float) -> Timing:
    turns, cpu, stamps = cycle(inputs), time.process_time(), [time.perf_counter()]
    while stamps[-1] - stamps[0] < seconds:
        call(next(turns))
        stamps.append(time.perf_counter())
    p50, p99 = np.percentile(np.diff(stamps), [50, 99]) * 1000
    return Timing(
        requests=len(stamps) - 1,
        seconds=stamps[-1] - stamps[0],
        p50_ms=p50,
        p99_ms=p99,
        cpu_seconds=time.process_time() - cpu,
    )


def _children_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
