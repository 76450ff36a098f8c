"""Several keys to one server, used as one."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from gmlaas_attacker.oracle import Cost, Transport, request_number, with_limits
from gmlaas_attacker.runs.journal import LastSender
from gmlaas_shared.card import Usage
from gmlaas_shared.errors import BudgetSpent, Flagged, GmlaasError, Unauthorized
from gmlaas_shared.protocol.waiting import ThrottledTooLong
from gmlaas_shared.query import Answer, Query

REQUESTS_PER_BUDGET = 10  # at least, so that little of a key's budget is left too small to use


class Keyring:
    """Keys take turns, a request each, so every key's early answers come before any key's late ones.

    A key that is spent, revoked, flagged or throttled for too long passes its turn to the next.
    """

    def __init__(self, transports: Sequence[Transport]) -> None:
        self._transports, card = list(transports), transports[0].card
        rows = min(transport.card.limits.max_rows for transport in transports)
        if budgets := [budget for transport in transports if (budget := transport.card.limits.budget)]:
            rows = min(rows, max(1, max(budgets) // REQUESTS_PER_BUDGET))
        self.card = with_limits(card, max_rows=rows)
        self._shut_out: dict[int, GmlaasError] = {}  # keys that are not worth asking again, by position
        self._sender: LastSender | None = None
        self._ids: list[str | None] = []  # of the keys, by position

    @contextmanager
    def noting(self, sender: LastSender) -> Iterator[None]:
        """Note the key of each request, so that a resumed run retries under the one that was charged."""
        self._ids = [usage.id if usage else None for usage in map(_usage_of, self._transports)]
        self._sender = sender
        try:
            yield
        finally:
            self._sender = None

    def usage(self) -> Usage | None:
        """The sum of the accounts of the keys that are not revoked."""
        usages = [usage for usage in map(_usage_of, self._transports) if usage]
        if not usages:
            return None
        totals = {}
        for name in ("queries", "remaining", "budget", "requests", "throttled"):
            counts = [getattr(usage, name) for usage in usages]
            totals[name] = None if None in counts else sum(counts)
        return usages[0].model_copy(update={"id": ",".join(usage.id for usage in usages), **totals})

    def send(self, query: Query, idempotency_key: str) -> tuple[Answer, Cost]:
        count, turn = len(self._transports), self._turn(idempotency_key)
        refusals: list[GmlaasError] = []
        for position in ((turn + passed) % count for passed in range(count)):
            if position in self._shut_out:
                continue
            if self._sender:
                self._sender.note(idempotency_key, self._ids[position])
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

    def _turn(self, idempotency_key: str) -> int:
        """The position of the key to try first."""
        key_id = self._sender.of(idempotency_key) if self._sender else None
        if key_id is not None and key_id in self._ids:
            return self._ids.index(key_id)
        return request_number(idempotency_key)


def _usage_of(transport: Transport) -> Usage | None:
    """None if the key is revoked, or the server keeps no accounts."""
    try:
        return transport.usage()
    except Unauthorized:
        return None


def spread(transports: Sequence[Transport]) -> Transport:
    return transports[0] if len(transports) == 1 else Keyring(transports)
