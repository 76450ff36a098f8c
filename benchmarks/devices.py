"""Served throughput and latency on a GPU, beside the same server on the CPU."""

import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import torch
import typer
from typer import Option

from benchmarks import tables
from benchmarks.defenses import LOADS
from benchmarks.results import Results
from benchmarks.servers import gmlaas_server
from benchmarks.timing import record, require
from benchmarks.victims import victims
from benchmarks.workloads import WORKLOADS
from gmlaas_shared.card import Task
from gmlaas_shared.datasets import stored_dataset

DATASETS: dict[Task, str] = {"node": "Cora", "graph": "AIDS"}


def main(
    seconds: Annotated[int, Option(min=1, help="For each measurement, at least.")] = 2,
    rounds: Annotated[int, Option(min=1)] = 3,
    out: Path = Path("out/devices.json"),
) -> None:
    """Time real queries in interleaved rounds."""
    require("redis-server", "wrk")
    results, folders = Results(datasets=DATASETS, rounds=rounds, seconds=seconds), victims(DATASETS)
    results.machine += f", {torch.cuda.get_device_name()}"
    data = {task: stored_dataset(folder) for task, folder in folders.items()}
    with ExitStack() as stack:
        endpoints = [
            stack.enter_context(gmlaas_server(device, [*folders.values()], device=device))
            for device in ("cpu", "cuda")
        ]
        for turn in range(rounds):
            for load, count in LOADS.items():
                print(f"round {turn + 1} of {rounds}: {load.workload}", file=sys.stderr)
                workload = WORKLOADS[load.workload]
                queries = workload.queries(data[workload.task], count)
                for endpoint in endpoints:
                    record(results, endpoint, load, queries)
    results.save(out)
    tables.show(results, {"devices": tables.devices})
    print(f"Saved to {out}")


if __name__ == "__main__":
    typer.run(main)
