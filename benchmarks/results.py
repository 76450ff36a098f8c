"""What a benchmark stores."""

import os
import platform
import re
import subprocess
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import Annotated

from pydantic import AfterValidator, BaseModel, Field

from gmlaas_shared.card import Task
from gmlaas_shared.storage.folders import write_json

CLOSE = 0.8  # of the fastest set-up's throughput

Figure = Annotated[float, AfterValidator(lambda value: round(value, 4))]


def machine() -> str:
    processor = re.findall(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()) or [platform.machine()]
    return f"{os.cpu_count()} cores of {processor[0]}"


def versions() -> dict[str, str]:
    redis = subprocess.check_output(["redis-server", "--version"], text=True)
    packages = {name: version(name) for name in ("torch", "torch-geometric")}
    return {"Python": platform.python_version(), **packages, "Redis": re.findall(r"v=(\S+)", redis)[0]}


class Timing(BaseModel, frozen=True):
    requests: int
    seconds: Figure
    p50_ms: Figure
    p99_ms: Figure
    cpu_seconds: Figure  # of the server, with its Redis
    generator_seconds: Figure = 0

    @property
    def per_second(self) -> float:
        return self.requests / self.seconds

    @property
    def cpu_ms(self) -> float:
        return 1000 * self.cpu_seconds / self.requests


class Cell(BaseModel):
    workload: str
    connections: int  # 0 for a model with no server
    name: str
    setup: str = ""
    rounds: list[Timing] = []

    def median(self, figure: str = "per_second") -> float:
        return float(median(getattr(timing, figure) for timing in self.rounds))


class Results(BaseModel):
    format: int = 1
    machine: str = Field(default_factory=machine)
    versions: dict[str, str] = Field(default_factory=versions)
    datasets: dict[Task, str]
    rounds: int
    seconds: int
    cells: list[Cell] = []
    peak_megabytes: dict[str, int] = {}  # by server

    def cell(self, workload: str, connections: int, name: str, setup: str = "") -> Cell:
        """It is added if new."""
        for cell in self.rivals(workload, connections, name):
            if cell.setup == setup:
                return cell
        self.cells.append(Cell(workload=workload, connections=connections, name=name, setup=setup))
        return self.cells[-1]

    def in_the_running(self, workload: str, connections: int, name: str, setup: str) -> bool:
        """Whether this set-up has missed no round, and is close to the fastest of its server."""
        rivals = self.rivals(workload, connections, name)
        most = max(len(cell.rounds) for cell in rivals)
        rates = {cell.setup: cell.median() for cell in rivals if len(cell.rounds) == most}
        return rates.get(setup, 0) >= CLOSE * max(rates.values())

    def rivals(self, *key: object) -> list[Cell]:
        return [cell for cell in self.cells if (cell.workload, cell.connections, cell.name) == key]

    def save(self, file: Path) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        write_json(file, self.model_dump())
