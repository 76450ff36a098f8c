"""Run folders: `run.json`, `journal.sqlite`, `checkpoints/QUERIES/` and `surrogate/`.

`run.json` holds its own checksum and those of the other files. While an attack has the folder open, and
after it is killed, that list lacks the journal, whose rows have checksums of their own, and the surrogate.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

from gmlaas_attacker.runs.journal import InUse, Journal, Traffic, label_type
from gmlaas_shared.card import Card
from gmlaas_shared.storage.folders import (
    corrupt,
    new_folder,
    publish,
    read_manifest,
    remove_scratch,
    scratch_folder,
    write_json,
)
from gmlaas_shared.storage.sealed import Sealed, read_checked, sha256

MANIFEST = "run.json"
JOURNAL = "journal.sqlite"
SURROGATE = "surrogate"
CHECKPOINTS = "checkpoints"

Status = Literal["unfinished", "finished", "out of server budget", "flagged", "throttled"]


class Plan(BaseModel, frozen=True):
    """What the user asked for. A run resumes only under the same plan."""

    method: str
    settings: dict[str, Any]
    budget: int
    seed: int
    pool: str | None


class Run(Sealed, frozen=False):
    id: str
    plan: Plan
    card: Card
    allowed: int  # the plan's budget, or less if the key had less left
    threads: int  # sums round by thread count, so a resumed run must use the same
    versions: dict[str, str]
    key_id: str | None  # names the key; is not the key
    server_start: int | None
    pool_item_keys: tuple[int, ...] = ()  # of a pool that may hold test items

    status: Status = "unfinished"
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    traffic: Traffic | None = None
    server_queries: int | None = None  # how far the key's count on the server rose during the run
    notes: dict[str, float] = Field(default={})
    sha256: dict[str, str] = Field(default={})  # by path in the folder

    def save(self, folder: Path, *complete: Path) -> None:
        """Also record the files in `complete`, which will change no more."""
        for path in filter(Path.exists, complete):
            _flush(path)
        for file in (file for path in complete for file in [path, *path.glob("*")] if file.is_file()):
            self.sha256[file.relative_to(folder).as_posix()] = sha256(file.read_bytes())
        write_json(folder / MANIFEST, self.document())


@cache
def versions() -> dict[str, str]:
    return {name: version(name) for name in ("gmlaas", "torch", "torch-geometric", "numpy")}


def create_run(folder: Path, run: Run) -> None:
    with new_folder(folder) as scratch:
        Journal.create(scratch / JOURNAL)
        run.save(scratch)


def read_run(folder: Path) -> Run:
    """The record of a run whose files are all as the attack wrote them."""
    if (folder / JOURNAL).exists() and not (folder / MANIFEST).exists():
        raise corrupt(folder, "run", f"{MANIFEST} is missing")
    run = read_manifest(folder / MANIFEST, Run, "run")
    for name, expected in run.sha256.items():
        read_checked(folder, name, expected, "run")
    if JOURNAL in run.sha256:
        for path in checkpoints(folder).values():
            if not _is_recorded(run, path):
                raise corrupt(folder, "run", f"{CHECKPOINTS}/{path.name} is not one of its checkpoints")
    else:
        with suppress(InUse):  # a run may be scored while it goes on
            _open_journal(folder, run).close()
    return run


@contextmanager
def writing(folder: Path, run: Run) -> Iterator[Journal]:
    """Hold the folder for one start of the attack, and record its files when that ends in any way."""
    with closing(_open_journal(folder, run)) as journal:
        run.sha256 = {name: digest for name, digest in run.sha256.items() if name.startswith(CHECKPOINTS)}
        remove_scratch(folder)
        for path in checkpoints(folder).values():
            if not _is_recorded(run, path):  # a kill came between the two writes; the replay makes it again
                shutil.rmtree(path)
        run.save(folder)
        try:
            yield journal
        finally:
            run.traffic = journal.traffic()
            _publish_surrogate(folder)
            journal.close()
            run.save(folder, folder / JOURNAL, folder / SURROGATE)


def checkpoint_path(folder: Path, queries: int) -> Path:
    return folder / CHECKPOINTS / f"{queries:09d}"


def checkpoints(folder: Path) -> dict[int, Path]:
    """Model folders by the queries spent on them, fewest first."""
    return {int(path.name): path for path in sorted((folder / CHECKPOINTS).glob("[0-9]" * 9))}


def discard_checkpoint(folder: Path, run: Run, queries: int) -> None:
    """The record goes first, so that a kill in between leaves a folder that resumes."""
    if (path := checkpoint_path(folder, queries)).exists():
        prefix = f"{CHECKPOINTS}/{path.name}/"
        run.sha256 = {name: digest for name, digest in run.sha256.items() if not name.startswith(prefix)}
        run.save(folder)
        shutil.rmtree(path)


def _flush(path: Path) -> None:
    """A file that is recorded before it is on the disk would make the run corrupt after a power cut."""
    for each in (*path.glob("*"), path, path.parent):
        descriptor = os.open(each, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _publish_surrogate(folder: Path) -> None:
    """Make `surrogate` a copy of the last checkpoint, if there is one."""
    if saved := checkpoints(folder):
        with scratch_folder(folder / SURROGATE) as scratch:
            shutil.copytree(saved[max(saved)], scratch, dirs_exist_ok=True)
            shutil.rmtree(folder / SURROGATE, ignore_errors=True)  # only now, in case the disk is full
            publish(scratch, folder / SURROGATE)


def _open_journal(folder: Path, run: Run) -> Journal:
    answered = max([run.traffic.queries if run.traffic else 0, *checkpoints(folder)])
    return Journal(folder / JOURNAL, answered=answered, label=label_type(run.card))


def _is_recorded(run: Run, checkpoint: Path) -> bool:
    return any(name.startswith(f"{CHECKPOINTS}/{checkpoint.name}/") for name in run.sha256)
