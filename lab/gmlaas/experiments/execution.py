"""Running one cell."""

import platform
import tempfile
from dataclasses import dataclass
from pathlib import Path

from gmlaas.experiments.cache import cached_honest_cost, defended_victim
from gmlaas.experiments.cell import Cell, Record
from gmlaas.trials.hosting import Deployment
from gmlaas.trials.processes import ProcessPool
from gmlaas.trials.runner import Trial, run_trial
from gmlaas_attacker.runs.folder import versions


@dataclass(frozen=True)
class Storage:
    """Where cells keep things. None of it affects their results."""

    cache: Path
    redis: str | None


def run_cell(processes: ProcessPool, cell: Cell, storage: Storage) -> Record:
    policy = {"rate": "off", **cell.policy}
    if storage.redis:
        policy["redis"] = storage.redis
    with tempfile.TemporaryDirectory(prefix="gmlaas-") as folder:
        victim = processes.call(defended_victim, cell, storage.cache, Path(folder))
        deployment = Deployment(victim, policy, cell.seed, cell.transport)
        trial = Trial(
            deployment,
            method=cell.method,
            budget=cell.budget,
            settings=cell.settings,
            keys=cell.keys or 1,
            seed=cell.seed,
            pool=cell.pool,
            split=cell.split,
            curve=cell.curves,
        )
        result = run_trial(processes, trial)
        return Record(
            cell=cell,
            versions=versions() | {"python": platform.python_version()},
            result=result.evaluation,
            refused=result.refused,
            utility=cached_honest_cost(processes, cell, deployment, storage.cache) if cell.utility else None,
        )
