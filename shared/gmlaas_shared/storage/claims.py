"""One writer at a time for each output folder, across processes."""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from gmlaas_shared.errors import BadSetting, OutputTaken

LOCK = ".in-use.lock"
_holders: dict[Path, int] = {}  # the thread that holds each folder


@contextmanager
def claim(path: Path) -> Iterator[None]:
    """Hold the folder `path`, which need not exist. Refuses at once if it is held or cannot be written.

    The holder may claim it again. A claim ends with its process, even after `kill -9`.
    """
    if _holders.get(folder := path.resolve()) == threading.get_ident():
        yield
        return
    with ExitStack() as undo:
        try:
            _lock(folder, undo)
        except Timeout:
            raise OutputTaken(f"another gmlaas command is writing to {path}") from None
        except OSError as error:
            raise BadSetting(f"cannot write to {path}: {error.strerror}") from None
        _holders[folder] = threading.get_ident()
        undo.callback(_holders.pop, folder)
        yield


def any_claimed() -> bool:
    """Whether this process holds a folder."""
    return bool(_holders)


def hidden_path(folder: Path, suffix: str) -> Path:
    """For the working files of `folder`: beside it, or inside if it is a volume or all that we may write."""
    inside = folder.is_dir() and (folder.is_mount() or not os.access(folder.parent, os.W_OK))
    return (folder if inside else folder.parent) / f".{folder.name}{suffix}"


def _lock(folder: Path, undo: ExitStack) -> None:
    for parent in reversed(folder.parents):
        if not parent.exists():
            parent.mkdir(exist_ok=True)
            undo.callback(_remove_if_empty, parent)
    if not folder.parent.is_dir():
        raise NotADirectoryError(None, f"{folder.parent} is not a folder")
    if folder.is_dir() and not os.access(folder, os.W_OK):
        raise PermissionError(None, "the folder is read-only")
    file = hidden_path(folder, LOCK)
    undo.enter_context(FileLock(file, blocking=False))
    # While it is still held, so that it is never another command's lock that goes.
    undo.callback(file.unlink, missing_ok=True)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
