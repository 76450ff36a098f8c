"""The SQLite file in which an embedded store lasts. It has a row for each Redis key, and for each member."""

import sqlite3
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from gmlaas_shared.errors import BadFolder

FORMAT = 1
SCHEMA = f"""
BEGIN;
CREATE TABLE keys (name BLOB PRIMARY KEY, kind TEXT NOT NULL, expires REAL, value BLOB);
CREATE INDEX expiring ON keys (expires) WHERE expires IS NOT NULL;
CREATE TABLE members (name BLOB, member BLOB, value NOT NULL, PRIMARY KEY (name, member));
CREATE TABLE last_server (port INTEGER, models TEXT);
INSERT INTO last_server VALUES (NULL, '[]');
PRAGMA user_version = {FORMAT};
COMMIT;
"""
# Each statement waits for the GIL, so a busy server's changes only keep up if many rows share one.
MAX_VARIABLES = 8000


class SaveError(OSError):
    pass


class StoredKey(NamedTuple):
    """A Redis key, or what has changed in it."""

    name: bytes
    kind: str | None = None  # None if it is gone
    expires: float | None = None  # Unix time
    value: bytes | None = None  # of a kind without members
    members: Mapping[bytes, bytes | float | None] = {}  # a hash's values, or scores; None if it is gone
    whole: bool = True  # whether it has no members but these


class StoreFile:
    def __init__(self, path: Path, *, read_only: bool = False) -> None:
        self.path = path
        if not read_only and not path.exists():
            path.touch(mode=0o600)  # SQLite gives its own files beside it the same mode
        address = f"{path.resolve().as_uri()}?mode={'ro' if read_only else 'rw'}"
        with self._opening():
            self._db = sqlite3.connect(
                address, uri=True, isolation_level=None, check_same_thread=False, cached_statements=8
            )
            (found,) = self._db.execute("PRAGMA user_version").fetchone()
            if found > FORMAT:
                raise BadFolder(f"{path} has store format {found}, which needs a newer gmlaas")
            if not read_only:
                self._db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;")
                self._db.execute("PRAGMA secure_delete = ON")  # what is erased may be clients' data
                if found == 0:
                    self._db.executescript(SCHEMA)

    def close(self) -> None:
        self._db.close()

    def merge_log(self) -> None:
        """Empty SQLite's log into the file, so that a copy of the file alone is whole."""
        with suppress(sqlite3.Error):  # it is just as safe in the log
            self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def last_server(self) -> tuple[int | None, set[str]]:
        """The port and the models of the last server that used it."""
        with self._opening():
            port, models = self._db.execute("SELECT port, models FROM last_server").fetchone()
        return port, set(orjson.loads(models))

    def note_server(self, port: int, models: set[str]) -> None:
        with self._opening():
            self._db.execute("UPDATE last_server SET port = ?, models = ?", (port, orjson.dumps([*models])))

    def read(self) -> Iterator[StoredKey]:
        """Every key that has not expired, as of one moment."""
        with self._opening(), self._transaction():
            live = "SELECT name, kind, expires, value FROM keys WHERE expires IS NULL OR expires > ?"
            for name, kind, expires, value in self._db.execute(live, (time.time(),)):
                members = self._db.execute("SELECT member, value FROM members WHERE name = ?", (name,))
                yield StoredKey(name, kind, expires, value, dict(members))

    def write(self, entries: Sequence[StoredKey], now: float) -> None:
        """All of them or none. They are all the changes up to `now`, so what had expired by then can go."""
        try:
            with self._transaction():
                self._write(entries)
                expired = "FROM keys WHERE expires < ?"
                self._db.execute(f"DELETE FROM members WHERE name IN (SELECT name {expired})", (now,))
                self._db.execute(f"DELETE {expired}", (now,))
        except sqlite3.Error as error:
            raise SaveError(f"cannot write {self.path}: {error}") from None

    def _write(self, entries: Sequence[StoredKey]) -> None:
        keys: list[tuple[Any, ...]] = []
        members: list[tuple[Any, ...]] = []
        for name, kind, expires, value, changed, whole in entries:
            if whole:
                self._db.execute("DELETE FROM members WHERE name = ?", (name,))
            if kind is None:
                self._db.execute("DELETE FROM keys WHERE name = ?", (name,))
                continue
            keys.append((name, kind, expires, value))
            members += [(name, member, own) for member, own in changed.items() if own is not None]
            if gone := [(name, member) for member, own in changed.items() if own is None]:
                self._db.executemany("DELETE FROM members WHERE name = ? AND member = ?", gone)
        # An update in place writes only the pages that differ, which matters for a large bitmap.
        update = "kind = excluded.kind, expires = excluded.expires, value = excluded.value"
        self._insert("keys", keys, f"(name) DO UPDATE SET {update}")
        self._insert("members", members, "(name, member) DO UPDATE SET value = excluded.value")

    def _insert(self, table: str, rows: Sequence[tuple[Any, ...]], on_conflict: str) -> None:
        if not rows:
            return
        width = len(rows[0])
        step = min(MAX_VARIABLES, self._db.getlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER)) // width
        for start in range(0, len(rows), step):
            part = rows[start : start + step]
            values = ",".join([f"({','.join('?' * width)})"] * len(part))
            statement = f"INSERT INTO {table} VALUES {values} ON CONFLICT {on_conflict}"
            self._db.execute(statement, [*chain.from_iterable(part)])

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        self._db.execute("BEGIN")
        with self._db:  # which commits, or rolls back
            yield

    @contextmanager
    def _opening(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise BadFolder(f"cannot use the store {self.path}: {error}") from None
