"""The stand-in for Redis that runs inside the server, and how it is saved as it changes."""

import asyncio
import math
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

from fakeredis import FakeAsyncRedis, FakeAsyncRedisConnection, FakeRedis, FakeServer

from gmlaas_server.stores.file import SaveError, StoredKey, StoreFile

SAVE_SECONDS = 0.2  # after a change
WITH_MEMBERS = ("hash", "set", "zset")

# For commands that leave most of a key as it is, the members that they may change, from the arguments after
# the key. After any other command the whole key is saved, which is always right, but slower.
CHANGED_MEMBERS: dict[str, Callable[[Sequence[bytes]], Sequence[bytes]]] = {
    **dict.fromkeys(["expire", "pexpire", "expireat", "pexpireat", "persist"], lambda arguments: ()),
    **dict.fromkeys(["hset", "hsetnx", "hincrby", "hincrbyfloat"], lambda arguments: arguments[::2]),
    **dict.fromkeys(["hdel", "sadd", "srem", "zrem"], lambda arguments: arguments),
    **dict.fromkeys(["zadd", "zincrby"], lambda arguments: arguments[:0:-2]),
}


class _Precompiled:
    """fakeredis's Lua runtime, but it compiles each script once. Each time would take a third of a charge."""

    def __init__(self, runtime: Any) -> None:
        self._runtime, self._compile = runtime, cache(runtime.compile)

    def execute(self, script: bytes | str) -> Any:
        return self._compile(script)()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._runtime, name)


class Embedded:
    """It lives in memory alone until `keep_in` is called.

    Scripts may write any key, so changes are noticed inside fakeredis, which has no public hook for that:
    `_run_command` sees every command, a script's too, and `notify_watch` every key that was changed.
    """

    def __init__(self) -> None:
        self._server = FakeServer()
        self._keys: Any = self._server.dbs[0]
        self._direct: Any = FakeRedis(server=self._server)
        self._file: StoreFile | None = None
        self._unsaved: dict[bytes, set[bytes] | None] = {}  # each key's members, or None for all of it
        self._changing: Sequence[bytes] | None = None  # the members, during a command that names them
        self._saving = asyncio.Lock()
        self._autosave: asyncio.Task[None] | None = None
        self.failure: SaveError | None = None  # of the latest save

    def client(self) -> FakeAsyncRedis:
        embedded = self

        class NotingConnection(FakeAsyncRedisConnection):
            async def _connect(self) -> None:
                await super()._connect()
                socket: Any = self._sock
                runtime = _Precompiled(socket._get_server_runtime(embedded._server))
                socket._get_server_runtime = lambda server: runtime
                if embedded._file is not None:
                    socket._run_command = partial(embedded._run_command, socket._run_command)

        return FakeAsyncRedis(
            server=self._server,
            connection_class=NotingConnection,
            decode_responses=True,
            max_connections=2**31,
        )

    def load(self, file: StoreFile) -> None:
        for entry in file.read():
            self._restore(entry)

    def keep_in(self, file: StoreFile) -> None:
        """Load the file, and save to it from now on. Call it before the client's first command."""
        self.load(file)
        self._file, self._keys.notify_watch = file, self._note_change

    async def save(self) -> None:
        """Return once every change so far is on disk."""
        async with self._saving:
            if self._file is None or not self._unsaved:
                return
            self._keys.remove_expired()  # else fakeredis keeps them until they are asked for
            changes, self._unsaved = self._unsaved, {}
            try:
                entries = [self._entry(name, members) for name, members in changes.items()]
                await asyncio.to_thread(self._file.write, entries, time.time())
            except BaseException as error:
                self._unsaved |= dict.fromkeys(changes)
                if isinstance(error, SaveError):
                    self.failure = error
                    self._save_soon()
                raise
            self.failure = None

    async def settle(self) -> None:
        """Save, and leave nothing in SQLite's log, which still holds what was deleted."""
        await self.save()
        async with self._saving:
            if self._file is not None:
                await asyncio.to_thread(self._file.merge_log)

    async def close(self) -> None:
        try:
            await self.settle()  # here, because SIGTERM ends the process before the file is closed
        finally:
            if self._autosave is not None:
                self._autosave.cancel()
                self._autosave = None

    def _run_command(
        self, run: Any, function: Any, signature: Any, arguments: list[bytes], script: bool
    ) -> Any:
        members = CHANGED_MEMBERS.get(signature.name)
        # A key that is new here may have expired, and then the file still has its old members.
        self._changing = members(arguments[1:]) if members and arguments[0] in self._keys else None
        try:
            return run(function, signature, arguments, script)
        finally:
            self._changing = None

    def _note_change(self, name: bytes) -> None:
        if self._changing is None:
            self._unsaved[name] = None
        elif (members := self._unsaved.setdefault(name, set())) is not None:
            members.update(self._changing)
        self._save_soon()

    def _save_soon(self) -> None:
        if self._autosave is None or self._autosave.done():
            self._autosave = asyncio.create_task(self._keep_saving())

    async def _keep_saving(self) -> None:
        while self._unsaved:
            await asyncio.sleep(SAVE_SECONDS)
            with suppress(SaveError):  # `failure` stops the charges meanwhile
                await self.save()

    def _entry(self, name: bytes, members: Collection[bytes] | None) -> StoredKey:
        if (item := self._keys.get(name)) is None:
            return StoredKey(name)
        value = item.value
        if isinstance(value, bytes):
            return StoredKey(name, "string", item.expireat, value)
        kind = "list" if isinstance(value, list) else value.model_type().decode()
        if kind not in WITH_MEMBERS:
            return StoredKey(name, "dump", item.expireat, self._direct.dump(name))
        wanted = value if members is None else members
        if kind == "set":
            found = {member: b"" if member in value else None for member in wanted}
        else:
            found = {member: value.get(member) for member in wanted}
        return StoredKey(name, kind, item.expireat, members=found, whole=members is None)

    def _restore(self, entry: StoredKey) -> None:
        name = entry.name
        if entry.kind == "string":
            self._direct.set(name, entry.value)
        elif entry.kind == "dump":
            self._direct.restore(name, 0, entry.value)
        else:
            self._restore_members(name, entry.kind, entry.members)
        if entry.expires is not None:
            self._direct.pexpireat(name, math.ceil(1000 * entry.expires))

    def _restore_members(self, name: bytes, kind: str | None, members: Mapping[bytes, Any]) -> None:
        """A command makes the key. The rest goes in directly, which is several times as fast."""
        first = next(iter(members))
        if kind == "set":
            self._direct.sadd(name, first)
            self._keys[name].value.update(members.keys())
            return
        command = ("HSET", name, first, 0) if kind == "hash" else ("ZADD", name, 0, first)
        self._direct.execute_command(*command)
        stored = self._keys[name].value
        for member, value in members.items():
            stored[member] = value
