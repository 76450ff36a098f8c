"""A trial: one attack on one deployment, from serving the victim to scoring the surrogate."""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gmlaas.trials.evaluation import Evaluation, Referee, Split, evaluate_with
from gmlaas.trials.hosting import Deployment, Host, RunningServer, hosted
from gmlaas.trials.pools import pool_for
from gmlaas.trials.processes import ProcessPool
from gmlaas.trials.shortcuts import Enough, Recording, Stopping
from gmlaas.verification import stored_items, trace
from gmlaas_attacker.attacks import ATTACKS, build_attack
from gmlaas_attacker.oracle import Transport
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
    enough: Enough | None = None  # when to end the attack before its budget is spent
    trace: bool = False  # try to trace its last surrogate by what the server kept, which takes HTTP
    recording: Path | None = None  # a file for its requests and their answers


@dataclass(frozen=True)
class TrialResult:
    evaluation: Evaluation | None  # None if the attack was refused before its first checkpoint
    refused: str | None  # how a defense ended the attack, by turning down one of its requests
    traced: bool | None = None  # whether `verify` found that the surrogate was copied from this server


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
    referee = Referee(victim, trial.split)
    with tempfile.TemporaryDirectory() as folder, host.clients(trial.keys) as clients:
        out = out or Path(folder, "run")
        keys: Transport = ResplittingKeyring(clients)  # so that an awkward limit does not pass for protection
        if trial.recording:
            keys = Recording(keys, trial.recording)
        if trial.enough:
            keys = Stopping(keys, trial.enough, referee, out)
        try:
            run_attack(
                keys,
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
        scores = evaluate_with(referee, out, curve=trial.curve) if checkpoints(out) else None
        traced = _is_traced(host, trial, out) if trial.trace and scores else None
    return TrialResult(scores, refused, traced)


def _is_traced(host: Host, trial: Trial, run: Path) -> bool:
    assert isinstance(host, RunningServer)
    victim = trial.deployment.victim
    verdicts = trace(run, victim, stored_items(victim, state_dir=host.state_dir), among=trial.keys)
    return any(verdict.copied for verdict in verdicts)
