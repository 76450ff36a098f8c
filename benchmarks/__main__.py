"""Start every server, check its labels, then time them all in interleaved rounds."""

import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer
from typer import Option

import gmlaas
from benchmarks import tables
from benchmarks.apps.answering import Models
from benchmarks.endpoints import Endpoint, Load
from benchmarks.peers import peer_versions, start_peers
from benchmarks.results import Results
from benchmarks.servers import DURABLE, GMLAAS, IMPORTED, gmlaas_server, textbook_server
from benchmarks.stack import compose_settings
from benchmarks.timing import check_labels, record, require, time_model
from benchmarks.victims import import_plain, save_plain, victims
from benchmarks.workloads import GRAPHS, IDS, LARGE, MANY_CONNECTIONS, PAIRS, SMALL, WORKLOADS
from gmlaas_server.inference.predictor import Predictor
from gmlaas_shared.card import Task
from gmlaas_shared.datasets import stored_dataset
from gmlaas_shared.graphs.tensors import inputs_of

DATASETS: dict[Task, str] = {"node": "Cora", "link": "Cora", "graph": "MUTAG"}
COMPARED = SMALL, LARGE, IDS, GRAPHS, PAIRS


def main(
    workload: Annotated[list[str] | None, Option(help="Part of a name, such as ids. Repeatable.")] = None,
    seconds: Annotated[int, Option(min=1, help="For each measurement, at least.")] = 1,
    rounds: Annotated[int, Option(min=1)] = 3,
    every_setup: Annotated[bool, Option(help="More set-ups of the peers, each on every load.")] = False,
    out: Path = Path("out/servers.json"),
) -> None:
    """Time `gmlaas serve` beside MLServer and LitServe."""
    require("redis-server", "wrk", "h2load", "nghttp")
    names = [name for name in COMPARED if not workload or any(part in name for part in workload)]
    if not names:
        raise SystemExit(f"no such workload; choose from: {', '.join(COMPARED)}")
    results, folders = Results(datasets=DATASETS, rounds=rounds, seconds=seconds), victims(DATASETS)
    results.versions |= peer_versions()
    own = {task: Predictor(gmlaas.load_model(path), stored_dataset(path)) for task, path in folders.items()}
    asked = {name: WORKLOADS[name].queries(own[WORKLOADS[name].task].data) for name in names}
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory()))
        plain = Models(file := save_plain(folders, folder / "plain.pt"))
        imported = [import_plain(plain.networks[task], path, folder / task) for task, path in folders.items()]
        endpoints = [
            e for workers in (1, 2) for e in _start_gmlaas(stack, [*folders.values()], imported, workers)
        ]
        endpoints.append(stack.enter_context(textbook_server(file)))
        endpoints += start_peers(stack, file, every_setup=every_setup)
        loads = [Load(name, connections) for name in names for connections in (1, MANY_CONNECTIONS)]
        field = {load: [endpoint for endpoint in endpoints if endpoint.takes(load)] for load in loads}
        for name, queries in asked.items():
            expected = [plain.answer([query.arrays()])[0].tolist() for query in queries]
            for endpoint in endpoints:
                if endpoint in field[Load(name, 1)] + field[Load(name, MANY_CONNECTIONS)]:
                    check_labels(endpoint, queries, expected)

        for turn in range(rounds):
            for load in loads:
                print(f"round {turn + 1} of {rounds}: {load.workload}, {load.connections}", file=sys.stderr)
                queries, task = asked[load.workload], WORKLOADS[load.workload].task
                for endpoint in field[load]:
                    record(results, endpoint, load, queries)
                field[load] = [
                    e
                    for e in field[load]
                    if e.name == GMLAAS or results.in_the_running(*load, e.name, e.setup)
                ]
                if load.connections == 1 and queries[0].x is not None:
                    network, inputs = plain.networks[task], [inputs_of(query) for query in queries]
                    bare = time_model(lambda given: network(**given), inputs, seconds)  # noqa: B023
                    results.cell(load.workload, 0, tables.PYG).rounds.append(bare)
                    ours = time_model(own[task].logits, queries, seconds)
                    results.cell(load.workload, 0, tables.OWN).rounds.append(ours)
    results.save(out)
    tables.show(results, tables.SERVERS)
    print(f"Saved to {out}")


def _start_gmlaas(stack: ExitStack, own: list[Path], imported: list[Path], workers: int) -> list[Endpoint]:
    servers = [(GMLAAS, own, []), (DURABLE, own, compose_settings()), (IMPORTED, imported, [])]
    return [
        replace(
            stack.enter_context(gmlaas_server(name, models, *redis_flags, workers=workers)),
            setup=f"workers={workers}",
            takes=lambda load: load.connections >= workers,
        )
        for name, models, redis_flags in servers
    ]


if __name__ == "__main__":
    typer.run(main)
