"""An audit's jobs: several at a time, none twice, each with a line of progress."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any

import orjson

from gmlaas.progress import Display
from gmlaas.trials.processes import ProcessPool, as_finished
from gmlaas_shared.errors import GmlaasError

Job = Future[Any]


class Jobs:
    """They start in the order in which they were added, so a job may wait for an earlier one."""

    def __init__(self, processes: ProcessPool, display: Display) -> None:
        self.processes, self._display = processes, display
        self._by_identity: dict[bytes, Job] = {}
        self._unreported: dict[Job, tuple[str, Callable[[Any], str]]] = {}

    def add(
        self,
        identity: object,
        name: str,
        work: Callable[[], Any],
        finding: Callable[[Any], str] = lambda _: "",
    ) -> Job:
        """The job with this identity, which is started if it is new. `finding` puts its result in words."""
        key = key_of(identity)
        if key not in self._by_identity:
            self._by_identity[key] = job = self.processes.submit(work)
            self._unreported[job] = name, finding
        return self._by_identity[key]

    def results(self, jobs: Iterable[Job]) -> list[Any]:
        """Each one's result, or its GmlaasError."""
        jobs = list(jobs)
        for _ in as_finished(jobs, self._report):
            pass
        self._report()
        return [result_of(job) for job in jobs]

    def _report(self) -> None:
        if not (total := len(self._by_identity)):
            return
        for job in [job for job in self._unreported if job.done()]:
            (name, finding), result = self._unreported.pop(job), result_of(job)
            ending = f" failed: {result}" if isinstance(result, GmlaasError) else finding(result)
            self._display.say(f"[{total - len(self._unreported)}/{total}] {name}{ending}")
        running = "; ".join(name for job, (name, _) in self._unreported.items() if job.running())
        self._display.advance(total - len(self._unreported), total, running)


def key_of(identity: object) -> bytes:
    return orjson.dumps(identity, option=orjson.OPT_SORT_KEYS)


def result_of(job: Job) -> Any:
    return error if isinstance(error := job.exception(), GmlaasError) else job.result()
