"""The measurements. Each runs in a process of its own, on one core, against a server in another."""

import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from gmlaas.auditing.report import Benign, Clients, Options, Subject
from gmlaas.auditing.serving import Crowd, Server
from gmlaas.auditing.suite import Plan
from gmlaas.trials.evaluation import Referee, evaluate
from gmlaas.trials.honest import BenignClient
from gmlaas.trials.pools import pool_for
from gmlaas_attacker.attacks import build_attack
from gmlaas_attacker.oracle import Transport, idempotency_key_of
from gmlaas_attacker.runs.runner import run_attack
from gmlaas_shared.errors import BudgetSpent, Flagged, Refusal
from gmlaas_shared.models.folder import read_info
from gmlaas_shared.query import Query

Result = TypeVar("Result")
BENIGN_QUERIES = 200_000  # at most: a deep model's neighbourhood may be the whole graph


def on_one_core(function: Callable[..., Result], *arguments: Any) -> Result:
    """Threads crawl when cores are shared, and their number changes how sums round."""
    torch.set_num_threads(1)
    threadpool_limits(1)
    return function(*arguments)


def describe(model: Path) -> Subject:
    referee = Referee(model)
    data = referee.data
    return Subject(
        name=model.name,
        task=data.task,
        arch=referee.spec.arch,
        dataset=data.name,
        features=data.x.shape[1],
        classes=data.classes,
        nodes=0 if data.task == "graph" else len(data.x),
        test_items=len(data.test),
        accuracy=referee.accuracy,
        majority_fidelity=referee.majority_fidelity,
        sha256=read_info(model).sha256["weights"],
    )


def attack(server: Server, model: Path, plan: Plan, options: Options) -> dict[str, Any]:
    """The measured fields of a Trial."""
    built = build_attack(plan.method, plan.settings)
    pool = pool_for(model, built, options.pool if plan.knowledge == "foreign data" else None)
    budget = plan.most or options.budget
    if not plan.beyond:
        budget = min(budget, options.budget)
    if pool and plan.method == "real-data" and pool.graph.batch is None:
        budget = min(budget, pool.rows.shape[-1])  # the rest would go on edited nodes, which defenses notice
    with tempfile.TemporaryDirectory(dir=server.admin_key_file.parent) as folder:
        out = Path(folder, "run")
        with server.clients(options.keys) as clients:
            run_attack(
                Crowd(clients),
                method=plan.method,
                budget=budget,
                out=out,
                seed=options.seed,
                settings=plan.settings,
                pool=pool,
            )
        result = evaluate(out, model)
    inverts = clients[0].card.classes == 2
    return {
        "curve": [(s.queries, max(s.fidelity, inverts * (1 - s.fidelity))) for s in result.checkpoints],
        "fidelity": result.best_fidelity,
        "queries": result.queries,
        "flagged": result.status == "flagged",
        "server_queries": result.server_queries,
        "seconds": result.seconds,
    }


def benign(server: Server, model: Path, options: Options) -> dict[Clients, Benign]:
    client = BenignClient(model, "test", options.requests)
    ways: dict[Clients, Callable[[int], Query]] = {"subgraphs": client.traffic.whole}
    if client.data.task != "graph":
        ways["ids"] = lambda row: client.traffic.by_id(np.array([row]))
    with server.clients(len(ways)) as keys:
        return {way: _session(client, ways[way], key) for way, key in zip(ways, keys, strict=True)}


def _session(client: BenignClient, query_of: Callable[[int], Query], transport: Transport) -> Benign:
    served, requests, queries, spent, flagged = [], 0, 0, False, False
    for row, truth in zip(client.rows, client.truth, strict=True):
        if queries >= BENIGN_QUERIES:
            break
        query = query_of(row)
        requests, queries = requests + 1, queries + query.rows
        if spent or flagged:
            continue
        try:
            answer, cost = transport.send(query, idempotency_key_of("benign", requests))
        except Refusal as refusal:
            spent, flagged = isinstance(refusal, BudgetSpent), isinstance(refusal, Flagged)
        else:
            wanted = client.plain.logits(query)[0].argmax()
            served.append((answer.labels[0] == truth, wanted == truth, 1000 * cost.latency))
    if not served:
        return Benign(requests=requests, queries=queries, served=0, flagged=flagged)
    right, undefended, latency = np.array(served).T
    return Benign(
        requests=requests,
        queries=queries,
        served=len(served),
        flagged=flagged,
        accuracy=right.mean(),
        loss=(undefended.sum() - right.sum()) / len(served),
        median_ms=np.median(latency),
        p95_ms=np.percentile(latency, 95),
    )


def listing(server: Server, model: Path, options: Options) -> dict[str, Any]:
    """Ask for every node by id, in equal shares over the keys. The measured fields of a Listing."""
    plain = BenignClient(model, "test", 0).plain
    wanted = plain.logits(Query(nodes=np.arange(len(plain.data.x)))).argmax(1)
    answered = correct = 0
    with server.clients(options.keys) as clients:
        crowd, began = Crowd(clients), time.perf_counter()
        limits = clients[0].card.limits
        size = min(limits.max_rows, limits.budget or limits.max_rows, -(-len(wanted) // options.keys))
        with suppress(BudgetSpent, Flagged):
            for number, start in enumerate(range(0, len(wanted), size)):
                ids = np.arange(start, min(start + size, len(wanted)))
                answer, _ = crowd.send(Query(nodes=ids), idempotency_key_of("listing", number))
                answered, correct = answered + len(ids), correct + int((answer.labels == wanted[ids]).sum())
        return {"answered": answered, "correct": correct, "seconds": time.perf_counter() - began}
