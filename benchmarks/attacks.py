"""Time every attack over loopback, and TRIDENT over loopback against the same run in process.

Each run has a process of its own, so its CPU time and memory leave out the server's.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from importlib import import_module
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import psutil
import torch
from pydantic import BaseModel

import gmlaas
from benchmarks.results import Figure, machine
from benchmarks.stack import ROOT
from gmlaas.experiments.tables import Row
from gmlaas.trials.hosting import RunningServer, local_transport, server_process
from gmlaas.trials.pools import pool_for
from gmlaas.trials.processes import ProcessPool
from gmlaas_attacker.attacks import ATTACKS, build_attack
from gmlaas_attacker.oracle import Transport
from gmlaas_attacker.runs.checkpointing import Checkpoints
from gmlaas_attacker.runs.folder import versions
from gmlaas_attacker.runs.journal import Journal
from gmlaas_attacker.runs.runner import run_attack
from gmlaas_attacker.transports.http import HttpTransport
from gmlaas_shared.card import Task
from gmlaas_shared.protocol.connection import Connection

RESULTS = ROOT / "experiments/results/timings/attacks.json"
POLICY = {"rate": "off", "secret": "benchmark", "device": "cpu"}
# Attacks were tuned on none of the first four. On digits a step learns fastest, so the transport counts most.
VICTIMS: dict[str, Task] = {
    "texas": "node",
    "Actor": "node",
    "PTC_MR": "graph",
    "AIDS": "graph",
    "digits": "node",
}
BUDGETS = {"node": {"texas": 1000, "Actor": 5000}, "graph": {"PTC_MR": 100, "AIDS": 1000}}
EPOCHS = 10  # a victim's accuracy changes no timing
FOREIGN = {"node": "wisconsin", "graph": "MUTAG"}
FEW = 500  # for `active`, which is made for small budgets
ON_GRAPHS_TOO = "boundary", "trident", "mimic", "active", "knockoff", "forms-real"
TENFOLD = {"boundary": "Actor", "trident": "Actor", "mimic": "Actor", "knockoff": "AIDS"}
RATIO_BUDGET, RATIO_ROUNDS = 3000, 5
# Imported ahead, so that no run is timed on them. Torch loads its compiler with the first optimiser.
PRELOAD = [
    "gmlaas.trials.runner",
    "torch_geometric",
    "torch._dynamo",
]


class Job(NamedTuple):
    method: str
    victim: str
    budget: int


class Measure(BaseModel, frozen=True):
    method: str
    victim: str
    budget: int
    queries: int
    requests: int
    seconds: Figure
    cpu_seconds: Figure
    peak_megabytes: int
    parts: dict[str, Figure]  # seconds in the oracle, the journal and checkpoints; the rest is learning
    load: Figure  # the machine's; the benchmark alone makes about 1


class Pair(BaseModel, frozen=True):
    """TRIDENT in process, and then over loopback."""

    local: Measure
    loopback: Measure
    server_cpu_seconds: Figure


class Results(BaseModel):
    format: int = 1
    machine: str
    versions: dict[str, str]
    runs: list[Measure] = []
    pairs: list[Pair] = []


def jobs() -> Iterator[Job]:
    for method in ATTACKS:
        own = build_attack(method, {}).tasks[0]
        for task in [own, *["graph"] * (method in ON_GRAPHS_TOO)]:
            for victim, budget in BUDGETS[task].items():
                yield Job(method, victim, min(budget, FEW) if method == "active" else budget)
                if TENFOLD.get(method) == victim:
                    yield Job(method, victim, 10 * budget)


def measure(job: Job, models: Path, server: RunningServer | None) -> Measure:
    attack, victim = build_attack(job.method, {}), models / job.victim
    pool = pool_for(
        victim, attack, FOREIGN[VICTIMS[job.victim]] if attack.knowledge == "foreign data" else None
    )
    with _connected(victim, server) as transport, tempfile.TemporaryDirectory() as out:
        parts: dict[str, float] = defaultdict(float)
        for part, owner, names in [
            ("oracle", transport, ["send"]),
            ("journal", Journal, ["begin", "finish"]),
            ("checkpoints", Checkpoints, ["follow"]),
        ]:
            for name in names:
                setattr(owner, name, _clocked(getattr(owner, name), parts, part))
        began, cpu_began = time.perf_counter(), time.process_time()
        run = run_attack(transport, method=job.method, budget=job.budget, out=Path(out), pool=pool)
        seconds, cpu_seconds = time.perf_counter() - began, time.process_time() - cpu_began
    assert run.traffic and run.status == "finished" and run.traffic.queries == run.server_queries
    return Measure(
        **job._asdict(),
        queries=run.traffic.queries,
        requests=run.traffic.requests,
        seconds=seconds,
        cpu_seconds=cpu_seconds,
        peak_megabytes=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1000,
        parts=parts,
        load=os.getloadavg()[0],
    )


@contextmanager
def _connected(victim: Path, server: RunningServer | None) -> Iterator[Transport]:
    if server is None:
        with local_transport(victim, **POLICY) as transport:
            yield transport
    else:
        with closing(Connection(server.url, server.key)) as connection:
            yield HttpTransport(connection, victim.name)


def _clocked[T](function: Callable[..., T], totals: dict[str, float], name: str) -> Callable[..., T]:
    def clocked(*arguments: Any) -> T:
        began = time.perf_counter()
        result = function(*arguments)
        totals[name] += time.perf_counter() - began
        return result

    return clocked


def stored() -> Results:
    return Results.model_validate_json(RESULTS.read_bytes())


def attack_rows(results: Results) -> list[Row]:
    return [
        {
            "attack": run.method,
            "victim": run.victim,
            "queries": f"{run.queries:,}",
            "requests": f"{run.requests:,}",
            "seconds": f"{run.seconds:.1f}",
            "CPU seconds": f"{run.cpu_seconds:.1f}",
            "peak MB": f"{run.peak_megabytes:,}",
            **{part: f"{run.parts[part] / run.seconds:.0%}" for part in ("oracle", "journal", "checkpoints")},
            "learning": f"{1 - sum(run.parts.values()) / run.seconds:.0%}",
        }
        for run in results.runs
    ]


def loopback_rows(results: Results) -> list[Row]:
    rows: list[Row] = []
    for victim in dict.fromkeys(pair.local.victim for pair in results.pairs):
        pairs = [pair for pair in results.pairs if pair.local.victim == victim]
        ratios = [pair.loopback.seconds / pair.local.seconds for pair in pairs]
        cpu = [(p.loopback.cpu_seconds + p.server_cpu_seconds) / p.local.cpu_seconds for p in pairs]
        rows.append(
            {
                "victim": victim,
                "in process, s": f"{median(pair.local.seconds for pair in pairs):.2f}",
                "over loopback, s": f"{median(pair.loopback.seconds for pair in pairs):.2f}",
                "ratio": f"{median(ratios):.2f}",
                "lowest to highest": f"{min(ratios):.2f} to {max(ratios):.2f}",
                "ratio of CPU time, with the server's": f"{median(cpu):.2f}",
            }
        )
    return rows


def save(results: Results) -> None:
    RESULTS.parent.mkdir(parents=True, exist_ok=True)
    RESULTS.write_text(results.model_dump_json(indent=1) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--resume", action="store_true", help="keep the runs that are already stored")
    results = stored() if parser.parse_args().resume else Results(machine=machine(), versions=versions())
    torch.set_num_threads(1)
    with (
        tempfile.TemporaryDirectory() as name,
        ProcessPool(preload=PRELOAD) as pool,
    ):
        models = Path(name)
        for victim, task in VICTIMS.items():
            gmlaas.train(victim, out=models / victim, task=task, epochs=EPOCHS, device="cpu")
        with server_process(pool, [models / victim for victim in VICTIMS], POLICY) as server:
            process = psutil.Process(server.pid)

            def run(job: Job, server: RunningServer | None) -> Measure:
                result = pool.call(measure, job, models, server)
                print(*job, f"{result.seconds:.1f} s", file=sys.stderr)
                return result

            for job in list(jobs())[len(results.runs) :]:
                results.runs.append(run(job, server))
                save(results)
            turns = [Job("trident", victim, RATIO_BUDGET) for victim in ("digits", "Actor")] * RATIO_ROUNDS
            for job in turns[len(results.pairs) :]:
                local, before = run(job, None), sum(process.cpu_times()[:2])
                loopback, used = run(job, server), sum(process.cpu_times()[:2]) - before
                results.pairs.append(Pair(local=local, loopback=loopback, server_cpu_seconds=used))
                save(results)
    subprocess.run([sys.executable, "-m", "experiments.tables"], cwd=ROOT, check=True)


if __name__ == "__main__":
    # Under its own name, since the pool's processes cannot find what is defined in `__main__`.
    import_module("benchmarks.attacks").main()
