"""Whose key a request brings, and what it may do.

What is remembered here only spares lookups. The charge checks it all again, so a change to a key holds
from its next request, on every replica.
"""

import time
from dataclasses import dataclass

from gmlaas_server.metering.accounts import ID_LENGTH, Account
from gmlaas_server.metering.admission import Quota
from gmlaas_server.metering.receipt import BAD_KEY, EXPIRED
from gmlaas_server.metering.store import Store
from gmlaas_shared.errors import Unauthorized

FRESH_SECONDS = 1.0  # after a lookup or a charge, for which a key's bodies are read without a lookup
MAX_REMEMBERED = 4096  # keys


@dataclass(slots=True)
class Caller:
    key_hash: str
    account: str
    trusted: bool
    models: list[str] | None
    fresh_until: float = 0

    @property
    def id(self) -> str:
        return self.account[:ID_LENGTH]

    def may_use(self, model: str) -> bool:
        return self.models is None or model in self.models


class Callers:
    def __init__(self, store: Store, max_lookups: int) -> None:
        self._store, self._lookups = store, Quota(max_lookups, "lookups")
        self._known: dict[str, Caller] = {}  # by the key's hash

    def known(self, key_hash: str) -> Caller | None:
        return self._known.get(key_hash)

    async def get(self, key_hash: str) -> Caller:
        caller = self._known.get(key_hash)
        return caller if caller and caller.fresh_until > time.monotonic() else await self.look_up(key_hash)

    async def look_up(self, key_hash: str) -> Caller:
        account = await self.account(key_hash)
        if len(self._known) >= MAX_REMEMBERED:
            self._known.clear()
        caller = Caller(key_hash, account.name, "trusted" in account.fields, account.models)
        self._known[key_hash] = caller
        self.confirm(caller)
        return caller

    def confirm(self, caller: Caller) -> None:
        caller.fresh_until = time.monotonic() + FRESH_SECONDS

    async def account(self, key_hash: str) -> Account:
        """The key's account as it is now, if the key is good."""
        # Keys that have not yet predicted here have one share, so made-up ones leave room for the rest.
        self._lookups.take(share := key_hash if key_hash in self._known else "", 1)
        try:
            account = await self._store.find(key_hash)
        finally:
            self._lookups.release(share, 1)
        if account and account.opens_with(key_hash) and not account.expired:
            return account
        self._known.pop(key_hash, None)
        refusal = Unauthorized(EXPIRED if account and account.opens_with(key_hash) else BAD_KEY)
        if account:  # so the operator sees that a client still uses an old secret
            self._store.refusals.add(account.name, refusal)
        raise refusal
