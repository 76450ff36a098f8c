"""The client of Redis, and what a store's failures mean."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from importlib.resources import files
from typing import Any
from urllib.parse import urlsplit
from weakref import WeakSet

from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError, ResponseError
from redis.exceptions import TimeoutError as RedisTimeout

from gmlaas_server.stores.file import SaveError
from gmlaas_shared.errors import BadSetting, Unavailable

RENEW_SECONDS = 0.2  # at least, between renewals


class _Pool(BlockingConnectionPool):
    """After a failover, open connections still lead to the old primary, which refuses writes or is silent."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._renewed: WeakSet[Any] = WeakSet()
        self._next_renewal = 0.0

    def renew(self) -> None:
        """Have each connection connect again before its next use."""
        if time.monotonic() >= self._next_renewal:
            self._next_renewal = time.monotonic() + RENEW_SECONDS
            self._renewed.clear()

    async def ensure_connection(self, connection: Any) -> None:
        if connection not in self._renewed:
            self._renewed.add(connection)
            await connection.disconnect(nowait=True)
        await super().ensure_connection(connection)


def connect(url: str) -> Redis:
    try:
        if "@" in url and "@" not in urlsplit(url).netloc:
            raise ValueError  # part of the password would be taken for the host, and shown in errors
        # No retries: a script whose reply was lost would be charged twice.
        pool = _Pool.from_url(
            url,
            retry=Retry(NoBackoff(), 0),
            socket_timeout=5,
            socket_connect_timeout=2,
            timeout=2,  # for a free connection
            decode_responses=True,
        )
    except ValueError:  # its message may quote the password
        raise BadSetting(
            "bad --redis URL: expected redis://[[USER]:PASSWORD@]HOST[:PORT][/DB], rediss:// or unix://, "
            "with the password percent-encoded"
        ) from None
    return Redis.from_pool(pool)


@cache
def lua(*names: str) -> str:
    """These files of `metering/`, as one script."""
    return "".join(files("gmlaas_server.metering").joinpath(name).read_text() for name in names)


@contextmanager
def reachable(redis: Redis) -> Iterator[None]:
    try:
        yield
    except (RedisError, OSError) as error:
        raise unavailable(redis, error) from error


def unavailable(redis: Redis, error: Exception) -> Unavailable:
    """The cause goes to the log alone: clients are not told where Redis is."""
    pool = redis.connection_pool
    if isinstance(pool, _Pool) and isinstance(error, ResponseError | RedisTimeout | TimeoutError):
        pool.renew()
    what = "Saving" if isinstance(error, SaveError) else "Redis"
    _log_once(what, str(error) or "it did not answer in time", minute=int(time.monotonic() // 60))
    return Unavailable("the metering store is unavailable", retry_after=1)


@lru_cache(maxsize=16)
def _log_once(what: str, cause: str, minute: int) -> None:
    logging.getLogger(__name__).warning("%s failed, so requests get 503: %s", what, cause)
