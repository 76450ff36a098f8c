"""A trial: one attack on one deployment, from serving the victim to scoring the surrogate."""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gmlaas.trials.evaluation import Evaluation, Split, evaluate
from gmlaas.trials.hosting import Deployment, Host, hosted
from gmlaas.trials.pools import pool_for
from gmlaas.trials.processes import ProcessPool
from gmlaas_attacker.attacks import ATTACKS, build_attack
from gmlaas_attacker.runs.folder import checkpoints
from gmlaas_attacker.runs.runner import run_attack
from gmlaas_attacker.tactics.resplitting import ResplittingKeyring
from gmlaas_server.defenses import DEFENSES
from gmlaas_server.settings import exact_settings
from gmlaas_shared.errors import Invalid

# What a pool that runs trials should import once, and not in each process.
PRELOAD = [__name__, *(target.partition(":")[0] for target in (ATTACKS | DEFENSES).values())]


@dataclass(frozen=True)
class Trial:
    deployment: Deployment
    method: str
    budget: int  # over all keys
    settings: Mapping[str, Any] = field(default_factory=dict)
    keys: int = 1
    seed: int = 0
    pool: str | None = None  # the attacker's data, where it is not the victim's own
    within_pool: bool = False  # spend no more queries than a pool of nodes or pairs has items
    split: Split = "test"  # to score on
    curve: bool = True  # score every checkpoint, not only the last


@dataclass(frozen=True)
class TrialResult:
    evaluation: Evaluation | None  # None if the attack was refused before its first checkpoint
    refused: str | None  # how a defense ended the attack, by turning down one of its requests


def run_trial(processes: ProcessPool, trial: Trial) -> TrialResult:
    """Against a server of its own."""
    with hosted(processes, trial.deployment) as host:
        return processes.call(attack_host, host, trial)


def attack_host(host: Host, trial: Trial, out: Path | None = None) -> TrialResult:
    """The attacker's side of a trial, with new keys. The run is kept only if `out` is given."""
    victim, refused = trial.deployment.victim, None
    attack = build_attack(trial.method, trial.settings)
    pool = pool_for(victim, attack, trial.pool, spare_val=trial.split == "val")
    budget = trial.budget
    if trial.within_pool and pool and pool.graph.batch is None:
        budget = min(budget, pool.rows.shape[-1])
    with tempfile.TemporaryDirectory() as folder, host.clients(trial.keys) as clients:
        out = out or Path(folder, "run")
        try:
            run_attack(
                ResplittingKeyring(clients),  # so that an awkward limit does not pass for protection
                method=trial.method,
                budget=budget,
                out=out,
                seed=trial.seed,
                settings=trial.settings,
                pool=pool,
            )
        except Invalid as refusal:
            if not exact_settings(**trial.deployment.policy).active_defenses():
                raise  # the attack is at fault
            refused = str(refusal)
        scores = evaluate(out, victim, split=trial.split, curve=trial.curve) if checkpoints(out) else None
    return TrialResult(scores, refused)
