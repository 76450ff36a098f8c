"""A bounded log of sampled requests, as `gmlaas audit --traffic` reads it. It holds clients' data."""

import asyncio
import logging
import random
from pathlib import Path

import numpy as np
import orjson
from filelock import FileLock

from gmlaas_server.settings import Settings
from gmlaas_shared.errors import BadSetting
from gmlaas_shared.query import Query


class RequestLog:
    """MODEL.jsonl holds a `/v1` body on each line. When it is full, it replaces MODEL.older.jsonl."""

    def __init__(self, folder: Path, settings: Settings) -> None:
        self._folder, self._share = folder, settings.request_log_share
        self._file_bytes = settings.request_log_bytes // 2
        self._writing: asyncio.Task[None] | None = None
        self._waiting: list[tuple[str, Query]] = []
        self._waiting_bytes = 0
        self._has_warned = False
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock = FileLock(folder / ".lock", mode=0o600)  # workers share the files
            with self._lock:
                pass
        except OSError as error:
            raise BadSetting(f"cannot log requests in {folder}: {error.strerror}") from None

    def sample(self, model: str, query: Query) -> None:
        """No reply waits for the disk. If that is slow, samples are dropped."""
        if random.random() >= self._share:
            return
        size = sum(array.nbytes for array in query.arrays().values())
        if self._waiting_bytes + size <= self._file_bytes:
            self._waiting.append((model, query))
            self._waiting_bytes += size
            if self._writing is None or self._writing.done():
                self._writing = asyncio.create_task(self._keep_writing())

    async def close(self) -> None:
        if self._writing is not None:
            await self._writing

    async def _keep_writing(self) -> None:
        while self._waiting:
            batch, self._waiting, self._waiting_bytes = self._waiting, [], 0
            try:
                await asyncio.to_thread(self._write, batch)
            except OSError as error:
                if not self._has_warned:
                    logging.getLogger(__name__).warning("warning: requests are not being logged: %s", error)
                self._has_warned = True

    def _write(self, batch: list[tuple[str, Query]]) -> None:
        for model, query in batch:
            body = {name: np.ascontiguousarray(array) for name, array in query.arrays().items()}
            line = orjson.dumps(body, option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE)
            if len(line) <= self._file_bytes:
                with self._lock:
                    self._append(self._folder / f"{model}.jsonl", line)

    def _append(self, path: Path, line: bytes) -> None:
        size = path.stat().st_size if path.exists() else 0
        if size + len(line) > self._file_bytes:
            path.replace(path.with_suffix(".older.jsonl"))
            size = 0
        path.touch(mode=0o600)
        with path.open("ab", buffering=0) as file:
            if file.write(line) < len(line):  # the disk is full, and half a line would spoil the file
                file.truncate(size)
