"""The Oracle that attacks are given."""

from gmlaas_attacker.oracle import Transport, idempotency_key_of
from gmlaas_attacker.runs.journal import Journal
from gmlaas_attacker.transports.splitting import join_answers, split_to_limits
from gmlaas_shared.card import Card
from gmlaas_shared.errors import BudgetSpent, Refusal
from gmlaas_shared.query import Answer, Query


class JournalledOracle:
    """Holds an attack to its budget, fits its queries to the limits, and pays for each once."""

    def __init__(self, transport: Transport, journal: Journal, card: Card, budget: int, run_id: str) -> None:
        self.card = card
        self.spent = 0
        self._transport, self._journal, self._budget, self._run_id = transport, journal, budget, run_id
        self._number = 0

    def ask(self, query: Query) -> Answer:
        if self.spent + query.rows > self._budget:
            raise BudgetSpent(f"the attack asked for more than its budget of {self._budget} queries")
        parts = list(
            split_to_limits(query, self.card.limits)
        )  # a piece that cannot fit is found before any is paid for
        return join_answers([(rows, self._ask_once(piece)) for rows, piece in parts])

    def _ask_once(self, query: Query) -> Answer:
        digest, idempotency_key = query.digest(), idempotency_key_of(self._run_id, self._number)
        answer = self._journal.begin(self._number, digest, idempotency_key)
        if answer is None:
            try:
                answer, cost = self._transport.send(query, idempotency_key)
            except Refusal:
                self._journal.forget_last()  # it cost nothing
                raise
            self._journal.finish(self._number, digest, idempotency_key, answer, cost)
        self._number += 1
        self.spent += query.rows
        return answer
