"""Redis, or the embedded stand-in that runs the same scripts: opening it, and what all its keys share."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from redis.exceptions import RedisError

from gmlaas_server.settings import Settings
from gmlaas_server.stores.embedded import Embedded
from gmlaas_server.stores.redisclient import connect, reachable
from gmlaas_server.stores.scopes import META, Scope, Served, find_scopes, upgrade
from gmlaas_shared.errors import BadFolder, ServerError

# Format 3 only adds fields. It keeps out older servers, which would accept expired keys and replaced secrets.
FORMAT = 3


class Database:
    def __init__(self, settings: Settings) -> None:
        self.embedded = Embedded()  # idle if there is a Redis
        self._redis: Any = (
            connect(settings.redis.get_secret_value()) if settings.redis else self.embedded.client()
        )
        self._meta: dict[str, str] = {"format": str(FORMAT), "secret": secrets.token_hex(32)}

    async def open(self) -> bytes:
        """Get ready to serve, and return the secret that all replicas share."""
        with starting():
            if (found := await self._format()) == 1:
                await upgrade(self._redis)
            if found < FORMAT:
                await self._redis.hset(META, "format", FORMAT)
            await self._write_meta()
            self._meta = await self._redis.hgetall(META)
        return str(self._meta["secret"]).encode()

    async def scopes(self, models: Sequence[Served]) -> dict[str, Scope]:
        """Where the state of each model that is about to be served is kept, by its name."""
        with starting():
            scopes = await find_scopes(self._redis, models, keep=True)
            self._meta = await self._redis.hgetall(META)
        return scopes

    async def scope(self, model: Served) -> str:
        """Where a model's state is kept. It needs no `open`, and changes nothing."""
        with starting():
            await self._format()
            return (await find_scopes(self._redis, [model], keep=False))[model.name].name

    async def swap_terms(self, terms: str) -> str | None:
        """Note what this server enforces, and return what the last one to start did."""
        with reachable(self._redis):
            before: str | None = await self._redis.set("gmlaas:terms", terms, get=True)
        return before

    async def close(self) -> None:
        await self._redis.aclose()
        await self.embedded.close()

    async def _write_meta(self) -> None:
        """Changes nothing, unless Redis is new or has come back empty."""
        pipe = self._redis.pipeline(transaction=False)
        for field, value in self._meta.items():
            pipe.hsetnx(META, field, value)
        # The pipeline's own error would quote the command, and so the secret.
        for reply in await pipe.execute(raise_on_error=False):
            if isinstance(reply, RedisError):
                raise reply

    async def _format(self) -> int:
        found = int(await self._redis.hget(META, "format") or FORMAT)
        if found > FORMAT:
            raise BadFolder(f"the store holds state in format {found}, which needs a newer gmlaas")
        return found


@contextmanager
def starting() -> Iterator[None]:
    """Before any client is served, the operator is told the cause."""
    try:
        yield
    except (RedisError, OSError) as error:
        raise ServerError(f"cannot use Redis: {error}") from None
