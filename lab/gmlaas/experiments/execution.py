"""Running cells: one, or many at once, here or on a Dask cluster."""

import multiprocessing
import platform
import tempfile
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from gmlaas.experiments.cache import cached_honest_cost, defended_victim
from gmlaas.experiments.cell import Cell, Record
from gmlaas.experiments.sources import own_revision
from gmlaas.trials.hosting import Deployment
from gmlaas.trials.processes import ProcessPool, as_finished, one_line_error
from gmlaas.trials.runner import PRELOAD, Trial, run_trial
from gmlaas_attacker.runs.folder import versions
from gmlaas_shared.errors import BadSetting

Submit = Callable[[Cell], Future[Record]]


@dataclass(frozen=True)
class Storage:
    """Where cells keep things. None of it affects their results, but for a device's rounding."""

    cache: Path
    redis: str | None
    device: str = "cpu"  # of the victims


def run_cell(processes: ProcessPool, cell: Cell, storage: Storage) -> Record:
    policy = {"rate": "off", **cell.policy}
    if storage.redis:
        policy["redis"] = storage.redis
    with tempfile.TemporaryDirectory(prefix="gmlaas-") as folder:
        victim = processes.call(defended_victim, cell, storage.cache, Path(folder), storage.device)
        deployment = Deployment(victim, policy, cell.seed, cell.transport, device=storage.device)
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
            versions=versions() | {"python": platform.python_version(), "source": own_revision()},
            result=result.evaluation,
            refused=result.refused,
            utility=cached_honest_cost(processes, cell, deployment, storage.cache) if cell.utility else None,
        )


def run_cells(cells: list[Cell], storage: Storage, jobs: int, dask: str | None) -> Generator[Record]:
    """A record for each cell, as they finish. Closing the generator stops the rest."""
    with _on_dask(dask, storage) if dask else _here(jobs, storage) as submit:
        futures = {submit(cell): cell for cell in cells}
        for future in as_finished(futures):
            error = future.exception()
            yield Record(cell=futures[future], error=str(one_line_error(error))) if error else future.result()


@contextmanager
def _here(jobs: int, storage: Storage) -> Iterator[Submit]:
    with ProcessPool(jobs, [__name__, *PRELOAD]) as processes:
        yield lambda cell: processes.submit(run_cell, processes, cell, storage)


@contextmanager
def _on_dask(address: str, storage: Storage) -> Iterator[Submit]:
    try:
        from distributed import Client
    except ImportError:
        raise BadSetting("--dask needs the dask extra: pip install '.[dask]' in the checkout") from None
    with Client(address, timeout=10) as client:
        # Starting a process changes global state for a moment, so a worker must have one pool at a time.
        if max(client.nthreads().values(), default=1) > 1:
            raise BadSetting("start the Dask workers with --nthreads 1, and as many processes as you like")
        executor = client.get_executor(pure=False)
        try:
            yield lambda cell: executor.submit(_on_worker, cell, storage)
        finally:
            executor.shutdown(wait=False)  # which cancels the cells that are left


def _on_worker(cell: Cell, storage: Storage) -> Record:
    # A worker is a daemon, which may have no children lest they outlive it. The pool's never do.
    multiprocessing.current_process().daemon = False
    with _here(1, storage) as submit:
        return submit(cell).result()
