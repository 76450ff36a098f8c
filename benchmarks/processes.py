"""A server's processes: starting them, and what they use."""

import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil

from benchmarks.stack import ROOT


class Processes:
    """These processes and all their descendants."""

    def __init__(self, *pids: int) -> None:
        self._roots, self._paused = [psutil.Process(pid) for pid in pids], False

    def __iter__(self) -> Iterator[psutil.Process]:
        return iter([each for root in self._roots for each in (root, *root.children(recursive=True))])

    def cpu_seconds(self) -> float:
        """User and system time, with that of children which have ended, such as Redis's snapshots."""
        return float(sum(sum(process.cpu_times()[:4]) for process in self))

    def peak_megabytes(self) -> float:
        statuses = "".join(Path(f"/proc/{process.pid}/status").read_text() for process in self)
        return sum(map(int, re.findall(r"VmHWM:\s+(\d+) kB", statuses))) * 1024 / 1e6

    def pause(self) -> None:
        """Until their turn, because a server that polls while idle would slow the one being timed."""
        self._paused = True
        for process in self:
            process.suspend()

    @contextmanager
    def awake(self) -> Iterator[None]:
        if paused := self._paused:
            self._paused = False
            for process in self:
                process.resume()
        try:
            yield
        finally:
            if paused:
                self.pause()


@contextmanager
def serving(command: Sequence[str | Path], probe: str, folder: Path, **variables: str) -> Iterator[int]:
    """Run `command` in `folder`, and yield its id once the URL `probe` answers with success."""
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONDONTWRITEBYTECODE": "", **variables}
    with (
        (log := folder / "log").open("w") as file,
        subprocess.Popen(command, cwd=folder, env=environment, stdout=file, stderr=file) as process,
    ):
        try:
            deadline = time.monotonic() + 120
            while not _answers(probe):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise SystemExit(f"{command[0]} did not start")
                time.sleep(0.2)
            yield process.pid
        finally:
            if process.poll() is not None:
                print(f"{command[0]} ended with {process.returncode}:\n{log.read_text()}", file=sys.stderr)
            with suppress(psutil.NoSuchProcess):
                for each in Processes(process.pid):
                    each.kill()


def _answers(url: str) -> bool:
    try:
        return httpx.get(url, verify=False, trust_env=False).is_success  # plain HTTP: load no certificates
    except httpx.TransportError:
        return False
