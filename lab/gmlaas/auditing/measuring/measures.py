"""The measurements, each made in a process of its own, as the report holds them."""

import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gmlaas.auditing.report import Checkpoint, VictimInfo
from gmlaas.trials.evaluation import Referee, Score, usable
from gmlaas.trials.honest import HonestClient
from gmlaas.trials.hosting import Host, LocalService
from gmlaas.trials.processes import ProcessPool
from gmlaas.trials.runner import Trial, run_trial
from gmlaas.trials.shortcuts import repeats
from gmlaas_attacker.attacks import inputs_needed
from gmlaas_attacker.oracle import idempotency_key_of
from gmlaas_attacker.tactics.resplitting import ResplittingKeyring
from gmlaas_server.offline.training import TRAINING_DEFAULTS, fit
from gmlaas_shared.backbones import Network, Spec, edge_arch
from gmlaas_shared.errors import BudgetSpent, Flagged
from gmlaas_shared.models.folder import read_info
from gmlaas_shared.query import Query

Found = dict[str, Any]  # the measured fields of an AttackResult or a Listing
VALIDATING = 5  # one in so many labels picks the epoch


def describe(model: Path) -> VictimInfo:
    """It asks nothing of an upstream, whose answers on this data are stored."""
    referee = Referee(model)
    data = referee.data
    return VictimInfo(
        name=model.name,
        task=data.task,
        kind=data.kind,
        inputs=inputs_needed(referee.spec),
        arch=referee.spec.arch,
        dataset=data.name,
        features=data.x.shape[1],
        classes=data.classes,
        nodes=0 if data.task == "graph" else len(data.x),
        test_items=len(data.test),
        rarest=int(referee.answers.unique(return_counts=True)[1].min()) if data.kind == "classes" else None,
        accuracy=referee.accuracy,
        majority_fidelity=referee.majority_fidelity,
        balanced_baseline=referee.balanced_baseline,
        sha256=read_info(model).sha256["weights"],
    )


def attack(processes: ProcessPool, trial: Trial) -> Found:
    result = run_trial(processes, trial)
    if (scores := result.evaluation) is None:
        return {"error": result.refused}
    spec = read_info(trial.deployment.victim).spec
    return {
        "checkpoints": [_checkpoint(score) for score in scores.checkpoints],
        "margin": scores.margin,
        "curve": [(score.queries, usable(score.fidelity, spec)) for score in scores.checkpoints],
        "fidelity": scores.best_fidelity,
        "queries": scores.queries,
        "flagged": scores.status == "flagged",
        "traced": result.traced,
        "server_queries": scores.server_queries,
        "seconds": scores.seconds,
        "error": result.refused,  # an attack that did not finish is no sign of protection
    }


def would_repeat(trial: Trial, recording: Path) -> bool:
    return repeats(LocalService(trial.deployment), trial.keys, recording)


def _checkpoint(score: Score) -> Checkpoint:
    return Checkpoint(balanced=score.balanced_fidelity, **score.model_dump())


def listing(host: Host, model: Path, keys: int) -> Found:
    """Ask for every node by id, in equal shares over the keys."""
    client = HonestClient(model)
    wanted = client.request(Query(nodes=np.arange(len(client.data.x)))).undefended.labels
    answered = correct = 0
    with host.clients(keys) as clients:
        keyring, began = ResplittingKeyring(clients), time.perf_counter()
        limits = clients[0].card.limits
        size = min(limits.max_rows, limits.budget or limits.max_rows, -(-len(wanted) // keys))
        with suppress(BudgetSpent, Flagged):
            for number, start in enumerate(range(0, len(wanted), size)):
                ids = np.arange(start, min(start + size, len(wanted)))
                answer, _ = keyring.send(Query(nodes=ids), idempotency_key_of("listing", number))
                same = np.isclose(answer.labels, wanted[ids], atol=1e-4).reshape(len(ids), -1).all(1)
                answered, correct = answered + len(ids), correct + int(same.sum())
        return {"answered": answered, "correct": correct, "seconds": time.perf_counter() - began}


def trained_alone(model: Path, labels: int, seed: int) -> Checkpoint:
    """The network of `gmlaas train`, from so many true labels outside the test set."""
    referee = Referee(model)
    data = referee.data
    torch.manual_seed(seed)
    rows = data.rows_except(data.test)
    rows = rows[data.labelled[rows]]
    rows = rows[torch.randperm(len(rows))[: max(2, labels)]]
    held = max(1, len(rows) // VALIDATING)
    arch = edge_arch(data.task, data.schema) or TRAINING_DEFAULTS[data.task].arch
    sizes = {"features": data.x.shape[1], "classes": data.classes}
    spec = Spec(task=data.task, kind=data.kind, arch=arch, **sizes, **data.schema.schema_fields())
    network = Network(spec, dropout=0.5)
    network.standardise(data.y[rows[held:]])
    fit(network, replace(data, train=rows[held:], val=rows[:held]).sparse(), epochs=200)
    return _checkpoint(referee.score(len(rows), network, {}))
