"""The two files through which a new server hands out its first keys."""

import re
import secrets
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

from gmlaas_server.metering.accounts import KEY_PREFIX, account_of, new_key
from gmlaas_server.metering.store import Store
from gmlaas_shared.errors import BadSetting
from gmlaas_shared.protocol.keyfile import read_key
from gmlaas_shared.storage.folders import write_file


def admin_key(path: Path) -> str:
    """The key in `path`, generated if there is none."""
    with _locked(path):
        if not _filled(path):
            _write(path, f"gmladmin_{secrets.token_urlsafe(32)}")
        return read_key(path)


async def provide_first_key(path: Path, store: Store, elsewhere: Sequence[Path] = ()) -> bool:
    """Make `path` hold a key that the store knows, and say whether that key still works.

    A key that the store does not know is never registered again, which would give it a fresh budget. It may
    still be good in another store, so it moves to `path`.old, and comes back when that store does.
    The files `elsewhere` may hold this store's first key from when it was served on another port.
    """
    spare = path.with_name(f"{path.name}.old")
    with _locked(path):
        keys = [read_key(path)] if _filled(path) else []
        if keys and not re.fullmatch(rf"{KEY_PREFIX}[\w-]{{43}}", keys[0]):
            raise BadSetting(f"{path} holds something other than a client key; choose another --key-file")
        if keys and spare.exists():
            keys += spare.read_text().split()
        for key in [*keys, *(key for other in elsewhere for key in other.read_text().split())]:
            if account := await store.find(account_of(key)):
                works = account.opens_with(account_of(key)) and not account.expired
                break
        else:
            await store.add(key := new_key(), "first")
            works = True
        if keys[:1] != [key]:
            if keys:
                _write(spare, "\n".join(other for other in keys if other != key))
            _write(path, key)
        return works


def _locked(path: Path) -> FileLock:
    """Replicas that start together must agree on one key."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(path.with_name(f".{path.name}.lock"))


def _filled(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def _write(path: Path, key: str) -> None:
    write_file(path, f"{key}\n".encode(), private=True)
