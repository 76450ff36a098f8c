"""Served throughput, latency and memory with each defense on, beside the same server with none."""

import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

import gmlaas
from benchmarks import tables
from benchmarks.endpoints import Load
from benchmarks.results import Results
from benchmarks.servers import gmlaas_server
from benchmarks.timing import record, require
from benchmarks.victims import victims
from benchmarks.wires import JSON
from benchmarks.workloads import (
    GRAPH,
    GRAPHS,
    HUGE,
    IDS,
    LARGE,
    MANY_CONNECTIONS,
    MANY_GRAPHS,
    SMALL,
    WORKLOADS,
)
from gmlaas_server.defense_parts.storage import is_missing
from gmlaas_server.defenses import DEFENSES, build_defense
from gmlaas_shared.card import Task
from gmlaas_shared.datasets import stored_dataset

# With the number of different requests in each. At one connection, the figure is the time of one request.
LOADS = {Load(name, MANY_CONNECTIONS): 256 for name in (SMALL, IDS, GRAPH, GRAPHS)}
LOADS |= {Load(name, 1): 8 for name in (LARGE, HUGE, MANY_GRAPHS)}
STEPS = 10  # of a defense's training: more would change its weights, not its size
RECOMMENDED = ["guard", "tiebreak"]  # also timed together


def main(
    defense: Annotated[list[str] | None, Option(help="Repeatable. By default, all.")] = None,
    nodes: Annotated[str, Option(help="The node model's dataset.")] = "Photo",
    graphs: Annotated[str, Option(help="The graph model's dataset.")] = "AIDS",
    seconds: Annotated[int, Option(min=1, help="For each measurement, at least.")] = 1,
    rounds: Annotated[int, Option(min=1)] = 2,
    out: Path = Path("out/defenses.json"),
) -> None:
    """Time real queries in interleaved rounds. Models and defenses are fitted on first use."""
    require("redis-server", "wrk")
    datasets: dict[Task, str] = {"node": nodes, "graph": graphs}
    results, folders = Results(datasets=datasets, rounds=rounds, seconds=seconds), victims(datasets)
    policies = {tables.UNDEFENDED: [], **{name: [name] for name in defense or DEFENSES}}
    if {*RECOMMENDED} <= policies.keys():
        policies[" + ".join(RECOMMENDED)] = RECOMMENDED
    for name in defense or DEFENSES:
        for folder in folders.values():
            if is_missing(folder, name, {}):
                print(f"fitting {name} to {folder}", file=sys.stderr)
                brief = {"steps": STEPS} if hasattr(build_defense(name, {}), "steps") else {}
                gmlaas.defend(folder, name, settings=brief, seed=0, device="cpu")
    data = {task: stored_dataset(folder) for task, folder in folders.items()}
    with ExitStack() as stack:
        # Some defenses act only on probabilities.
        *endpoints, last = (
            stack.enter_context(gmlaas_server(name, [*folders.values()], defense=on, output="probs"))
            for name, on in {**policies, tables.AS_JSON: []}.items()
        )
        url = last.url.replace("/v2/", "/v1/").replace("/infer", "/predict")
        endpoints.append(replace(last, url=url, wire=JSON))
        for turn in range(rounds):
            for load, count in LOADS.items():
                print(f"round {turn + 1} of {rounds}: {load.workload}", file=sys.stderr)
                queries = (workload := WORKLOADS[load.workload]).queries(data[workload.task], count)
                for endpoint in endpoints:
                    record(results, endpoint, load, queries, answers=3 if load.connections == 1 else 5)
        results.peak_megabytes = {each.name: round(each.processes.peak_megabytes()) for each in endpoints}
    results.save(out)
    tables.show(results, tables.DEFENSES)
    print(f"Saved to {out}")


if __name__ == "__main__":
    typer.run(main)
