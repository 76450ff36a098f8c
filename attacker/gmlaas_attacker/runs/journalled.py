"""The Oracle that attacks are given.

The server may shut an attack out in the middle of a round. So that no paid answer is lost, the rest of that
round gets guesses, which are marked as such, and are neither journalled nor counted. The attack then stops
at its next step.
"""

from collections.abc import Iterator
from contextlib import suppress

from gmlaas_attacker.answers import as_guess
from gmlaas_attacker.attacks import Attack, Pool, Step
from gmlaas_attacker.oracle import ShutOut, Transport, idempotency_key_of
from gmlaas_attacker.runs.guessing import Guesser
from gmlaas_attacker.runs.journal import Journal
from gmlaas_attacker.surrogates.building import build_network
from gmlaas_attacker.transports.splitting import join_answers, split_to_limits
from gmlaas_shared.backbones import Network
from gmlaas_shared.card import Card
from gmlaas_shared.errors import BudgetSpent, Flagged, Refusal
from gmlaas_shared.protocol.waiting import ThrottledTooLong
from gmlaas_shared.query import Answer, Query


class JournalledOracle:
    """Holds an attack to its budget, fits its queries to the limits, and pays for each once."""

    def __init__(
        self, transport: Transport, journal: Journal, card: Card, budget: int, run_id: str, pool: Pool | None
    ) -> None:
        self.card = card
        self.spent = 0
        self.refusal: Flagged | ThrottledTooLong | None = None  # once it is set, nothing more is sent
        self._transport, self._journal, self._budget, self._run_id = transport, journal, budget, run_id
        self._number = 0
        self._pool, self._guesser = pool, Guesser(card, pool)
        self._learned = 0  # the queries spent at the attack's last step

    def steps(self, attack: Attack) -> Iterator[Step]:
        """The attack's steps. If it is shut out before it has anything to learn from, one untrained."""
        with suppress(ShutOut):
            for step in attack.run(self, self._budget, self._pool):
                self._guesser.surrogate, self._learned = step.model, self.spent
                yield step
                if self.refusal:
                    break
        if self.refusal and self._guesser.surrogate is None:
            yield Step(_untrained(self.card))

    def ask(self, query: Query) -> Answer:
        if self.spent + query.rows > self._budget:
            raise BudgetSpent(f"the attack asked for more than its budget of {self._budget} queries")
        # A list, so that a piece that cannot fit is found before any is paid for.
        parts = list(split_to_limits(query, self.card.limits))
        return join_answers([(rows, self._ask_once(piece)) for rows, piece in parts])

    def _ask_once(self, query: Query) -> Answer:
        if self.refusal is None:
            try:
                answer = self._pay(query)
            except (Flagged, ThrottledTooLong) as refusal:
                self.refusal = refusal
            else:
                self._guesser.hear(query, answer)
                return answer
        if self.spent == self._learned:  # there is no round to finish
            raise ShutOut
        self._budget -= query.rows  # an attack may ask until its budget is refused
        return as_guess(self._guesser.guess(query))

    def _pay(self, query: Query) -> Answer:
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


def _untrained(card: Card) -> Network:
    """It gives one answer to everything. Random weights would sometimes agree with the victim by luck."""
    network = build_network(card)
    for weight in network.parameters():
        weight.detach().zero_()
    return network.eval()
