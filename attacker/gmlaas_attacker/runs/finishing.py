"""Ending an attack that the server has shut out, without losing an answer that was paid for.

An attack learns in rounds, and may be in the middle of one. The rest of that round gets guesses, which
are marked as such, and are neither journalled nor counted. The attack then stops at its next step.
"""

from collections.abc import Iterator
from contextlib import suppress

from gmlaas_attacker.answers import as_guess
from gmlaas_attacker.attacks import Attack, Pool, Step
from gmlaas_attacker.oracle import ShutOut, Transport
from gmlaas_attacker.runs.folder import Run
from gmlaas_attacker.runs.guessing import Guesser
from gmlaas_attacker.runs.journal import Journal
from gmlaas_attacker.runs.journalled import JournalledOracle
from gmlaas_attacker.surrogates.building import build_network
from gmlaas_attacker.transports.waiting import ThrottledTooLong
from gmlaas_shared.backbones import Network
from gmlaas_shared.card import Card
from gmlaas_shared.errors import Flagged
from gmlaas_shared.query import Answer, Query


class FinishingOracle(JournalledOracle):
    def __init__(self, transport: Transport, journal: Journal, run: Run, pool: Pool | None) -> None:
        super().__init__(transport, journal, run.card, run.allowed, run.id)
        self.refusal: Flagged | ThrottledTooLong | None = None  # once it is set, nothing more is sent
        self._pool, self._guesser = pool, Guesser(run.card, pool)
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

    def _ask_once(self, query: Query) -> Answer:
        if self.refusal is None:
            try:
                answer = super()._ask_once(query)
            except (Flagged, ThrottledTooLong) as refusal:
                self.refusal = refusal
            else:
                self._guesser.hear(query, answer)
                return answer
        if self.spent == self._learned:  # there is no round to finish
            raise ShutOut
        self._budget -= query.rows  # an attack may ask until its budget is refused
        return as_guess(self._guesser.guess(query))


def _untrained(card: Card) -> Network:
    """It gives one class to everything. Random weights would sometimes agree with the victim by luck."""
    network = build_network(card)
    for weight in network.parameters():
        weight.detach().zero_()
    return network.eval()
