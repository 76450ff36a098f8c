"""The measurements, each against a server of its own, as the report holds them."""

import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from gmlaas.auditing.measuring.suite import PlannedAttack
from gmlaas.auditing.report import AuditOptions, Clients, HonestResult, VictimInfo
from gmlaas.trials.evaluation import Referee, usable
from gmlaas.trials.honest import HonestClient, Session
from gmlaas.trials.hosting import Deployment, Host
from gmlaas.trials.processes import ProcessPool
from gmlaas.trials.runner import Trial, run_trial
from gmlaas_attacker.oracle import idempotency_key_of
from gmlaas_attacker.tactics.resplitting import ResplittingKeyring
from gmlaas_shared.errors import BudgetSpent, Flagged
from gmlaas_shared.models.folder import read_info
from gmlaas_shared.query import Query

HONEST_QUERIES = 200_000  # at most: a deep model's neighbourhood may be the whole graph


def describe(model: Path) -> VictimInfo:
    referee = Referee(model)
    data = referee.data
    return VictimInfo(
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


def attack(
    processes: ProcessPool, deployment: Deployment, plan: PlannedAttack, options: AuditOptions
) -> dict[str, Any]:
    """The measured fields of an AttackResult."""
    budget = plan.max_queries or options.budget
    trial = Trial(
        deployment,
        method=plan.method,
        budget=budget if plan.beyond else min(budget, options.budget),
        settings=plan.settings,
        keys=options.keys,
        seed=options.seed,
        pool=options.pool if plan.knowledge == "foreign data" else None,
        within_pool=plan.within_pool,
    )
    result = run_trial(processes, trial)
    if (scores := result.evaluation) is None:
        return {"error": result.refused}
    classes = read_info(deployment.victim).spec.classes
    return {
        "curve": [(score.queries, usable(score.fidelity, classes)) for score in scores.checkpoints],
        "fidelity": scores.best_fidelity,
        "queries": scores.queries,
        "flagged": scores.status == "flagged",
        "server_queries": scores.server_queries,
        "seconds": scores.seconds,
        "error": result.refused,  # an attack that did not finish is no sign of protection
    }


def honest(host: Host, model: Path, options: AuditOptions) -> dict[Clients, HonestResult]:
    """One key for each way to ask."""
    client = HonestClient(model, "test", options.requests)
    with host.clients(2) as (first, second):
        sessions: dict[Clients, Session] = {
            "subgraphs": client.ask(first, client.subgraphs(), HONEST_QUERIES)
        }
        if client.data.task != "graph":
            sessions["ids"] = client.ask(second, client.ids(), HONEST_QUERIES)
    return {way: _summary(session) for way, session in sessions.items()}


def _summary(session: Session) -> HonestResult:
    answered, measured = session.answered, {}
    if answered:
        milliseconds = [1000 * each.latency for each in answered]
        measured = {
            "accuracy": session.accuracy(),
            # Rounded, so that a loss of exactly --max-loss does not exceed it by an error of subtraction.
            "loss": round(session.undefended_accuracy(answered) - session.accuracy(), 12),
            "median_ms": float(np.median(milliseconds)),
            "p95_ms": float(np.percentile(milliseconds, 95)),
        }
    return HonestResult(
        requests=len(session.exchanges),
        queries=sum(each.queries for each in session.exchanges),
        served=len(answered),
        flagged=session.flagged,
        **measured,
    )


def listing(host: Host, model: Path, options: AuditOptions) -> dict[str, Any]:
    """Ask for every node by id, in equal shares over the keys. The measured fields of a Listing."""
    client = HonestClient(model, "test", 0)
    wanted = client.undefended(Query(nodes=np.arange(len(client.data.x)))).labels
    answered = correct = 0
    with host.clients(options.keys) as clients:
        keys, began = ResplittingKeyring(clients), time.perf_counter()
        limits = clients[0].card.limits
        size = min(limits.max_rows, limits.budget or limits.max_rows, -(-len(wanted) // options.keys))
        with suppress(BudgetSpent, Flagged):
            for number, start in enumerate(range(0, len(wanted), size)):
                ids = np.arange(start, min(start + size, len(wanted)))
                answer, _ = keys.send(Query(nodes=ids), idempotency_key_of("listing", number))
                answered, correct = answered + len(ids), correct + int((answer.labels == wanted[ids]).sum())
        return {"answered": answered, "correct": correct, "seconds": time.perf_counter() - began}
