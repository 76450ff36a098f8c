"""Reading keys as the operator sees them."""

from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from itertools import batched
from typing import Any

from gmlaas_server.metering.accounts import read_accounts
from gmlaas_server.metering.suspicions import Suspicions
from gmlaas_server.metering.tracking import Tracking
from gmlaas_server.settings import Settings
from gmlaas_shared.protocol.keyreport import KeyReport

AT_ONCE = 25  # keys, which take a few milliseconds; predictions go on in between


class Reports:
    def __init__(self, redis: Any, settings: Settings) -> None:
        self.trackings: Sequence[Tracking] = ()  # of the models being served
        self._redis, self._settings = redis, settings
        self._suspicions = Suspicions(redis)

    async def read(self, accounts: Sequence[str]) -> AsyncIterator[tuple[str, KeyReport]]:
        """Each account that exists, with its report."""
        for names in batched(accounts, AT_ONCE):
            found, suspicions = await read_accounts(self._redis, names, self._settings), defaultdict(list)
            for each in await self._suspicions.read({one.id: one.name for one in found}, self.trackings):
                suspicions[each.key_id].append(each)
            for account in found:
                yield account.name, account.report(suspicions[account.id])
