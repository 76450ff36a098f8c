"""Which of a state folder's stores a server gets. Servers that run at the same time never share one."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from gmlaas_server.stores.file import StoreFile

FOLDER = "stores"


def store_paths(state_dir: Path) -> list[Path]:
    """The oldest first."""
    return sorted((state_dir / FOLDER).glob("*.sqlite"), key=lambda path: (len(path.name), path.name))


@contextmanager
def claim_store(state_dir: Path, port: int, models: set[str]) -> Iterator[StoreFile]:
    """The free store that was last used on this port, else with one of these models; else a new one.

    `models` holds their names and identities. So a server keeps its keys through a change of either port
    or models, and an unrelated server does not take them.
    """
    folder = state_dir / FOLDER
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with ExitStack() as held:
        # One server chooses at a time, or it could take a store that another is looking at for one in use.
        with _lock(folder / "choice", wait=True):
            path = _best_free(store_paths(state_dir), port, models) or _new_path(folder)
            held.enter_context(_lock(path))
            file = held.enter_context(closing(StoreFile(path)))
            file.note_server(port, models)
        yield file


def _best_free(paths: list[Path], port: int, models: set[str]) -> Path | None:
    matches = {}
    for path in paths:
        try:
            with _lock(path), closing(StoreFile(path)) as file:
                last_port, last_models = file.last_server()
        except Timeout:  # a running server has it
            continue
        if last_port in (port, None) or last_models & models:
            matches[path] = last_port == port, len(last_models & models)
    return max(matches, key=matches.__getitem__, default=None)


def _new_path(folder: Path) -> Path:
    return next(path for number in count(1) if not (path := folder / f"{number}.sqlite").exists())


def _lock(path: Path, *, wait: bool = False) -> FileLock:
    """The system frees it when its process ends, however that happens."""
    return FileLock(path.with_suffix(".lock"), timeout=-1 if wait else 0, mode=0o600)
