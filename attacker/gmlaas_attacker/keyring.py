"""Several keys to one server, used as one."""

from collections.abc import Sequence
from contextlib import suppress

from gmlaas_attacker.oracle import Cost, Transport, request_number
from gmlaas_attacker.waiting import ThrottledTooLong
from gmlaas_shared.card import Usage
from gmlaas_shared.errors import BudgetSpent, Flagged, GmlaasError, Unauthorized
from gmlaas_shared.query import Answer, Query

REQUESTS_PER_BUDGET = 10  # at least, so that little of a key's budget is left too small to use


class Keyring:
    """Keys take turns, a request each, so every key's early answers come before any key's late ones.

    The turn follows from the request's number, so a resumed run retries under the key that was charged.
    A key that is spent, revoked, flagged or throttled for too long passes its turn to the next.
    """

    def __init__(self, transports: Sequence[Transport]) -> None:
        self._transports, card = list(transports), transports[0].card
        rows = min(transport.card.limits.max_rows for transport in transports)
        if budgets := [budget for transport in transports if (budget := transport.card.limits.budget)]:
            rows = min(rows, max(1, max(budgets) // REQUESTS_PER_BUDGET))
        self.card = card.model_copy(update={"limits": card.limits.model_copy(update={"max_rows": rows})})
        self._shut_out: dict[int, GmlaasError] = {}  # keys that are not worth asking again, by position

    def usage(self) -> Usage | None:
        """The sum of the accounts of the keys that are not revoked."""
        usages: list[Usage] = []
        for transport in self._transports:
            with suppress(Unauthorized):
                usages += filter(None, [transport.usage()])
        if not usages:
            return None
        totals = {}
        for name in ("queries", "remaining", "budget", "requests", "throttled"):
            counts = [getattr(usage, name) for usage in usages]
            totals[name] = None if None in counts else sum(counts)
        return usages[0].model_copy(update={"id": ",".join(usage.id for usage in usages), **totals})

    def send(self, query: Query, idempotency_key: str) -> tuple[Answer, Cost]:
        count, turn = len(self._transports), request_number(idempotency_key)
        refusals: list[GmlaasError] = []
        for position in ((turn + passed) % count for passed in range(count)):
            if position in self._shut_out:
                continue
            try:
                return self._transports[position].send(query, idempotency_key)
            except (Flagged, ThrottledTooLong) as refusal:
                self._shut_out[position] = refusal
            except (BudgetSpent, Unauthorized) as refusal:
                refusals.append(refusal)
        # A key that is shut out is named before a spent one, because the operator can let it in again.
        refusals += self._shut_out.values()
        self._shut_out.clear()
        raise refusals[-1]


def spread(transports: Sequence[Transport]) -> Transport:
    return transports[0] if len(transports) == 1 else Keyring(transports)
