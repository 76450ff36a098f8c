"""Whether a Redis that answers is also fit to meter with."""

import logging
import re
import time
from typing import Any

from redis.exceptions import ResponseError

from gmlaas_server.stores.redisclient import lua

RECHECK_SECONDS = 1.0
SCRATCH = "gmlaas:key:probe"


class Unfit(ResponseError):
    pass


class RedisChecks:
    def __init__(self, redis: Any) -> None:
        self._redis = redis
        self._policy, self._due = "noeviction", 0.0
        self._warned = False

    async def commands(self, *, with_evidence: bool, with_kept_items: bool) -> None:
        """An ACL, or an old version, may deny a command that only some requests reach."""
        scripts = ["periods.lua", "total.lua", "meter.lua", "altered.lua", "refund.lua", "refusals.lua"]
        scripts += ["evidence.lua"] * with_evidence + ["kept.lua"] * with_kept_items
        needed = sorted(set(re.findall(r"redis\.call\('(\w+)'", lua(*scripts))))
        if denied := await self._redis.eval(lua("probe.lua"), 1, SCRATCH, *needed):
            raise Unfit(f"it does not let scripts run {denied}: check its ACL, and that it is 6.2 or later")

    async def eviction(self, *, now: bool = False) -> None:
        """The policy can change while the server runs, so it is read again now and then."""
        if now or time.monotonic() >= self._due:
            self._due = time.monotonic() + RECHECK_SECONDS
            self._policy = await self._read_policy()
        if self._policy != "noeviction":
            raise Unfit(
                f"its maxmemory-policy is {self._policy}, so it may drop keys, flags and receipts: "
                "set it to noeviction"
            )

    async def _read_policy(self) -> str:
        try:
            return str((await self._redis.info("memory")).get("maxmemory_policy", "noeviction"))
        except ResponseError as error:
            if not re.search("permission|unknown command", str(error)):
                raise
        # Many ACLs deny INFO, and such a Redis may well be set up right.
        if not self._warned:
            self._warned = True
            logging.getLogger(__name__).warning(
                "warning: Redis denies INFO, so its maxmemory-policy is not checked; it must be noeviction"
            )
        return "noeviction"
