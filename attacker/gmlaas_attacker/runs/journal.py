"""The record of paid-for answers.

Attacks are deterministic given their seed and answers, so a resumed run asks the same queries again and
gets them from here. Only each query's digest is kept: the queries of a long run would fill gigabytes.
"""

import os
import sqlite3
import zlib
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from gmlaas_attacker.oracle import Cost
from gmlaas_shared.card import Card
from gmlaas_shared.errors import BadFolder, OutputTaken
from gmlaas_shared.query import Answer
from gmlaas_shared.storage.folders import corrupt

SCHEMA = """
PRAGMA journal_mode = WAL;
CREATE TABLE requests (
    number INTEGER PRIMARY KEY, digest TEXT NOT NULL, idempotency_key TEXT NOT NULL, labels BLOB, probs BLOB,
    attempts INTEGER, bytes_sent INTEGER, bytes_received INTEGER, latency REAL, throttled REAL,
    checksum INTEGER
);
"""
# The exclusive lock keeps a second process from resuming a run that is still going.
OPENING = "PRAGMA locking_mode = EXCLUSIVE; PRAGMA synchronous = NORMAL; BEGIN EXCLUSIVE; COMMIT;"
WRITE = "INSERT OR REPLACE INTO requests VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
FIELDS = 10  # of a row, before its checksum
ONE_CLASS = np.dtype("<i8")


class InUse(OutputTaken):
    pass


class Traffic(BaseModel, frozen=True):
    """Totals over every start of a run."""

    queries: int
    requests: int
    bytes_sent: int
    bytes_received: int
    latency_ms: dict[str, float]
    throttled_seconds: float


class LastSender:
    """Which of several keys sent the latest request. Only under that key is a retry free."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        db.execute("CREATE TABLE IF NOT EXISTS sender (only INTEGER PRIMARY KEY, request TEXT, key_id TEXT)")

    def note(self, idempotency_key: str, key_id: str | None) -> None:
        self._db.execute("INSERT OR REPLACE INTO sender VALUES (0, ?, ?)", [idempotency_key, key_id])

    def of(self, idempotency_key: str) -> str | None:
        row = self._db.execute("SELECT key_id FROM sender WHERE request = ?", [idempotency_key]).fetchone()
        return row[0] if row else None


def label_type(card: Card) -> np.dtype[Any]:
    """How one row of `Answer.labels` is stored."""
    if card.kind == "classes":
        return ONE_CLASS
    return np.dtype(("<f4" if card.kind == "values" else "<i8", (card.classes,)))


class Journal:
    def __init__(self, path: Path, *, answered: int = 0, label: np.dtype[Any] = ONE_CLASS) -> None:
        """Open it, unless a row is damaged or it has fewer than `answered` queries' answers."""
        # SQLite would take an empty file for a new database, and delete its write-ahead log.
        if not path.is_file() or not path.stat().st_size:
            raise corrupt(path.parent, "run", f"{path.name} is missing or empty")
        if not os.access(path, os.W_OK):
            raise BadFolder(f"cannot open {path}: SQLite must be able to write to it")
        self._label = label
        self._db = sqlite3.connect(path, timeout=0, isolation_level=None)
        try:
            self._db.executescript(OPENING)
            self._count = self._check(answered)
        except (sqlite3.DatabaseError, ValueError) as error:
            self.close()
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
                raise InUse(f"{path.parent} is in use by another attack") from None
            raise corrupt(path.parent, "run", f"{path.name}: {error}") from None

    @staticmethod
    def create(path: Path) -> None:
        with closing(sqlite3.connect(path)) as db:
            db.executescript(SCHEMA)

    def close(self) -> None:
        self._db.close()

    def sync(self) -> None:
        """Every write outlives the process at once, but a power cut only after this."""
        self._db.execute("PRAGMA wal_checkpoint")

    def is_empty(self) -> bool:
        return not self._count

    def begin(self, number: int, digest: str, idempotency_key: str) -> Answer | None:
        """Note a request before it is sent, or return its answer if that is already paid for."""
        if number == self._count:
            self._write([number, digest, idempotency_key, *[None] * (FIELDS - 3)])
            self._count += 1
            return None
        sql = "SELECT digest, labels, probs FROM requests WHERE number = ?"
        noted, labels, probs = self._db.execute(sql, [number]).fetchone()
        if noted != digest:
            raise BadFolder(
                f"cannot resume: request {number} differs from the journal's, so nothing was sent; "
                "resume with the same versions of gmlaas and torch, on the same kind of processor"
            )
        if labels is None:
            return None
        labels = np.frombuffer(labels, self._label).copy()
        return Answer(labels, probs and np.frombuffer(probs, "<f4").reshape(len(labels), -1).copy())

    def finish(self, number: int, digest: str, idempotency_key: str, answer: Answer, cost: Cost) -> None:
        probs = None if answer.probs is None else answer.probs.tobytes()
        counts = cost.requests, cost.bytes_sent, cost.bytes_received
        seconds = float(cost.latency), float(cost.throttled)  # as SQLite gives them back, for the checksum
        self._write([number, digest, idempotency_key, answer.labels.tobytes(), probs, *counts, *seconds])

    def last_sender(self) -> LastSender:
        return LastSender(self._db)

    def forget_last(self) -> None:
        self._count -= 1
        self._db.execute("DELETE FROM requests WHERE number = ?", [self._count])

    def traffic(self) -> Traffic:
        columns = "length(labels), attempts, bytes_sent, bytes_received, throttled, latency"
        rows = np.array(self._db.execute(f"SELECT {columns} FROM requests WHERE labels NOT NULL").fetchall())
        label_bytes, requests, sent, received, throttled, _ = rows.reshape(-1, 6).sum(0)
        latency = {f"p{p}": 1000 * np.percentile(rows[:, -1], p) for p in (50, 90, 99) if len(rows)}
        return Traffic(
            queries=label_bytes // self._label.itemsize,
            requests=requests,
            bytes_sent=sent,
            bytes_received=received,
            latency_ms=latency,
            throttled_seconds=throttled,
        )

    def _write(self, row: Sequence[Any]) -> None:
        self._db.execute(WRITE, [*row, _checksum(row)])

    def _check(self, answered: int) -> int:
        """The number of requests."""
        count = queries = 0
        for *row, checksum in self._db.execute("SELECT * FROM requests ORDER BY number"):
            if row[0] != count or checksum != _checksum(row):
                raise ValueError(f"request {count} is missing or fails its checksum")
            count, queries = count + 1, queries + len(row[3] or b"") // self._label.itemsize
        if queries < answered:
            raise ValueError(f"it holds {queries} of the {answered} answers that the run was given")
        return count


def _checksum(row: Sequence[Any]) -> int:
    """SQLite notices a damaged page only where its structure is hit."""
    return zlib.crc32(b"\0".join(part if isinstance(part, bytes) else str(part).encode() for part in row))
