"""Running many cells at once, each in a process of its own, here or on a Dask cluster."""

import tempfile
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing, contextmanager

from gmlaas.experiments.cell import Cell, Record
from gmlaas.experiments.execution import Site, run_cell
from gmlaas.trials.processes import POLL_SECONDS, Processes, one_line_error
from gmlaas_shared.errors import GmlaasError

Submit = Callable[[Cell], Future[Record]]


def run_cells(cells: list[Cell], site: Site, jobs: int, dask: str | None) -> Generator[Record]:
    """A record for each cell, as they finish. Closing the generator stops the rest."""
    with _on_dask(dask, site) if dask else _here(jobs, site) as submit:
        waiting = {submit(cell): cell for cell in cells}
        while waiting:
            for future in wait(waiting, POLL_SECONDS, FIRST_COMPLETED).done:
                cell, error = waiting.pop(future), future.exception()
                yield Record(cell=cell, error=str(one_line_error(error))) if error else future.result()


@contextmanager
def _here(jobs: int, site: Site) -> Iterator[Submit]:
    """In a process of its own, a cell that crashes or runs out of memory takes no other with it."""

    def run_apart(cell: Cell) -> Record:
        with tempfile.TemporaryDirectory(prefix="gmlaas-") as folder:
            return processes.call(_run_in, folder, cell, site)

    threads = ThreadPoolExecutor(jobs)
    try:
        with closing(Processes([__name__])) as processes:
            yield lambda cell: threads.submit(run_apart, cell)
    finally:
        threads.shutdown(cancel_futures=True)


def _run_in(folder: str, cell: Cell, site: Site) -> Record:
    tempfile.tempdir = folder  # which the parent removes, even if this process is killed
    return run_cell(cell, site)


@contextmanager
def _on_dask(address: str, site: Site) -> Iterator[Submit]:
    try:
        from distributed import Client
    except ImportError:
        raise GmlaasError("--dask needs the dask extra: pip install '.[dask]' in the checkout") from None
    with Client(address, timeout=10) as client:
        # Torch's random state is global to a process, so two cells in one would not be reproducible.
        if max(client.nthreads().values(), default=1) > 1:
            raise GmlaasError("start the Dask workers with --nthreads 1, and as many processes as you like")
        executor = client.get_executor(pure=False)
        try:
            yield lambda cell: executor.submit(run_cell, cell, site)
        finally:
            executor.shutdown(wait=False)  # which cancels the cells that are left
