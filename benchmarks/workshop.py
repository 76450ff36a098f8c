"""A folder in which `benchmarks.features` runs commands, and makes what they need when first asked."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path

from pydantic import BaseModel

from benchmarks.inputs import SHAPES
from benchmarks.processes import serving
from benchmarks.results import Figure
from benchmarks.stack import HOST, ROOT, RedisServer, free_port

# Below the earliest stop, so that a victim and its floor train for the same number.
EPOCHS = {
    "texas": 200,
    "Actor": 100,
    "Photo": 100,
    "cora-1x": 30,
    "cora-10x": 30,
    "arxiv-sized": 3,
    "AIDS": 20,
    "Mutagenicity": 10,
}
BUDGET = 2000


class Cost(BaseModel, frozen=True):
    seconds: Figure
    cpu_seconds: Figure
    peak_megabytes: int


class Workspace:
    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self.folder, self._stack, self._costs = folder, stack, dict[str, Cost]()

    def run(self, command: str) -> Cost:
        """Python with these arguments. A command that has run already is not run again."""
        if command not in self._costs:
            clocked = [sys.executable, "-S", str(ROOT / "benchmarks/clock.py"), sys.executable]
            done = subprocess.run(
                [*clocked, *command.split()],
                cwd=self.folder,
                env=os.environ | {"PYTHONPATH": str(ROOT), "PYTHONDONTWRITEBYTECODE": ""},
                capture_output=True,
                text=True,
            )
            if done.returncode:
                raise SystemExit(f"python {command} failed:\n{done.stderr}")
            *output, (seconds, cpu_seconds, peak) = map(str.split, done.stdout.splitlines())
            if output and output[-1][:1] == ["alone"]:
                _, seconds, cpu_seconds = output[-1]
            self._costs[command] = Cost(
                seconds=float(seconds), cpu_seconds=float(cpu_seconds), peak_megabytes=int(peak)
            )
        return self._costs[command]

    def files(self, name: str, kind: str = "graph.npz") -> str:
        if name not in SHAPES:
            return name
        self.run(f"-m benchmarks.inputs {name} {name}")
        return f"{name}/{kind}"

    def train(self, name: str) -> Cost:
        return self.run(
            f"-m gmlaas train --dataset {self.files(name)} --epochs {EPOCHS[name]} --out models/{name}"
        )

    def victim(self, name: str) -> str:
        self.train(name)
        return f"models/{name}"

    def plain_train(self, name: str) -> Cost:
        return self.run(f"-m benchmarks.calls plain_train {self.victim(name)} {EPOCHS[name]} {name}.pt")

    def plain_passes(self, name: str, passes: int) -> Cost:
        return self.run(f"-m benchmarks.calls plain_passes {self.victim(name)} {passes}")

    @cached_property
    def redis(self) -> str:
        return self._stack.enter_context(RedisServer(self.folder / "redis", "--save", "")).url

    @contextmanager
    def server(self, name: str) -> Iterator[str]:
        """Yields its URL. It marks answers, so that `verify` has something to test."""
        port, flags = free_port(), f"--redis {self.redis} --rate off --defense dawn --key-file key"
        command = f"-m gmlaas serve --model {self.victim(name)} --port {port} {flags}".split()
        with serving([sys.executable, *command], f"http://{HOST}:{port}/v2/health/ready", self.folder):
            yield f"http://{HOST}:{port}"

    def attacked(self, name: str) -> str:
        if not (self.folder / (out := f"runs/{name}")).exists():
            with self.server(name) as url:
                self.run(
                    f"-m gmlaas attack {url} --key-file key --method noise --budget {BUDGET} --out {out}"
                )
        return out
