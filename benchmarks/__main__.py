"""Start every peer, check its labels, then time them all in interleaved rounds."""

import math
import os
import platform
import shutil
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import httpx
import torch
import typer
from typer import Option

import gmlaas
from benchmarks.peers import PEERS, Endpoint, redis_server
from benchmarks.table import Cell, markdown
from benchmarks.textbook import PlainGCN
from benchmarks.timing import Timing, time_model, time_server
from benchmarks.workloads import workloads
from gmlaas_shared.backbones import inputs_of
from gmlaas_shared.datasets import Dataset, stored_dataset
from gmlaas_shared.query import Query

CROWD = 32  # connections, beside a single one
# wrk drops each connection's last request, so a slow server is timed until that loss is a tenth at most.
ANSWERS_PER_CONNECTION = 10


def main(
    model: Annotated[Path | None, Option(help="A GCN victim's folder. Else one is trained on Cora.")] = None,
    seconds: Annotated[int, Option(min=1, help="For each measurement, at least.")] = 5,
    rounds: Annotated[int, Option(min=1)] = 3,
    out: Path = Path("out/benchmark.md"),
) -> None:
    """Time `gmlaas serve` beside a textbook FastAPI server. Needs wrk and redis-server."""
    if missing := [program for program in ("wrk", "redis-server") if not shutil.which(program)]:
        raise SystemExit(f"the benchmark needs {' and '.join(missing)} on PATH")
    torch.set_num_threads(1)
    timings: dict[Cell, list[Timing]] = defaultdict(list)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        victim = model.resolve() if model else folder / "cora"
        if not model:
            gmlaas.train("Cora", out=victim, device="cpu")
        data, plain = stored_dataset(victim), PlainGCN(victim)
        models = {"PyG's forward pass alone": plain, "gmlaas's forward pass alone": gmlaas.load_model(victim)}
        redis = stack.enter_context(redis_server(folder))
        endpoints = [endpoint for peer in PEERS for endpoint in stack.enter_context(peer(victim, redis))]
        # A new connection each time: uvicorn closes idle ones after about one measurement.
        client = stack.enter_context(
            httpx.Client(timeout=120, limits=httpx.Limits(max_keepalive_connections=0), trust_env=False)
        )
        asked = workloads(data)
        for queries in asked.values():
            _check_labels(client, endpoints, queries, plain, data)
        for endpoint in endpoints:  # a warm-up, which fills each server's pool of Redis connections
            time_server(client, endpoint, asked["12 node ids"], CROWD, 2)

        for turn in range(rounds):
            for workload, queries in asked.items():
                print(f"round {turn + 1} of {rounds}: {workload}", file=sys.stderr)
                alone = [time_server(client, endpoint, queries, 1, seconds) for endpoint in endpoints]
                for endpoint, timing in zip(endpoints, alone, strict=True):
                    timings[Cell(workload, 1, endpoint.name)].append(timing)
                for endpoint, timing in zip(endpoints, alone, strict=True):
                    enough = max(seconds, math.ceil(ANSWERS_PER_CONNECTION * CROWD / timing.per_second))
                    crowded = time_server(client, endpoint, queries, CROWD, enough)
                    timings[Cell(workload, CROWD, endpoint.name)].append(crowded)
                if queries[0].x is not None:
                    for name, network in models.items():
                        timings[Cell(workload, None, name)].append(time_model(network, queries, seconds))

    report = (
        f"{markdown(timings)}\n\n"
        f"A GCN on {data.name}; medians of {rounds} interleaved rounds of at least {seconds} s. "
        "Each server is one process with one torch thread, "
        "and counts every query in a Redis that writes nothing to disk. "
        f"wrk, Redis and the server share {os.cpu_count()} {platform.machine()} cores; "
        f"Python {platform.python_version()}, torch {torch.__version__}. "
        "Every server gave the labels of the plain PyG model, and no request failed.\n"
    )
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(report)
    print(f"{report}\nSaved to {out}")


@torch.inference_mode()
def _check_labels(
    client: httpx.Client, endpoints: list[Endpoint], queries: list[Query], plain: PlainGCN, data: Dataset
) -> None:
    hosted = plain(data.x, data.edge_index)
    for query in queries:
        logits = hosted[query.nodes] if query.x is None else plain(**inputs_of(query))
        for endpoint in endpoints:
            if endpoint.labels(client, query) != logits.argmax(1).tolist():
                raise SystemExit(f"{endpoint.name} does not give the labels of the plain PyG model")


if __name__ == "__main__":
    typer.run(main)
