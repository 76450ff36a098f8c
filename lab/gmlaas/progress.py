"""Progress on stderr: a live bar in a terminal, a line now and then in a log."""

import time
from collections.abc import Mapping

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

LOG_SECONDS = 10


class Display:
    def __init__(self, title: str, quiet: bool, unit: str = "queries") -> None:
        self._console = Console(stderr=True, quiet=quiet, markup=False, highlight=False, soft_wrap=True)
        name, note = (
            TextColumn(text, markup=False) for text in ("{task.description}", "{task.fields[note]}")
        )
        columns = name, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), note
        self._live = self._console.is_terminal and not quiet
        self._bar = Progress(*columns, console=self._console, refresh_per_second=4)
        self._task = self._bar.add_task(title, note="")
        self._count, self._unit = f"{title}:", unit
        self._logged = dict.fromkeys(("count", "wait"), -float("inf"))

    def update(self, spent: int, allowed: int, notes: Mapping[str, float]) -> None:
        notes_text = ", ".join(f"{name.replace('_', ' ')} {value:.3g}" for name, value in notes.items())
        self.advance(spent, allowed, notes_text)

    def advance(self, spent: int, allowed: int, note: str) -> None:
        self._bar.update(self._task, completed=spent, total=allowed)
        self._count = f"{self._bar.tasks[0].description}: {spent}/{allowed} {self._unit}"
        self._show(note, "count")

    def say(self, line: str) -> None:
        """A line that stays."""
        self._logged["count"] = time.monotonic()
        self._console.print(line)

    def note(self, text: str) -> None:
        """Why it waits. A log gets this however recent its last count is, or a long wait would look hung."""
        self._show(text, "wait")

    def _show(self, text: str, kind: str) -> None:
        if self._live:
            self._bar.start()
            self._bar.update(self._task, note=text)
        elif time.monotonic() - self._logged[kind] >= LOG_SECONDS:
            self._logged[kind] = time.monotonic()
            self._console.print(f"{self._count}  {text}".rstrip())

    def close(self) -> None:
        if self._live:
            self._bar.stop()
