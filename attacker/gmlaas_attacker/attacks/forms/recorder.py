"""Keeping every answer, for an attack that does not otherwise learn from them all."""

from torch import Tensor

from gmlaas_attacker.answers import answered_rows, has_guesses
from gmlaas_attacker.oracle import Oracle, ShutOut
from gmlaas_attacker.queries.targets import probs_of
from gmlaas_shared.query import Answer, Query


class Recorder:
    """An Oracle that raises `ShutOut` in place of giving a guess."""

    def __init__(self, oracle: Oracle) -> None:
        self.card, self._oracle = oracle.card, oracle
        self.queries: list[Query] = []
        self.answers: list[Tensor] = []

    def ask(self, query: Query) -> Answer:
        answer = self._oracle.ask(query)
        if answered_rows(answer).any():
            self.queries.append(query)
            self.answers.append(probs_of(answer, self.card.classes))
        if has_guesses(answer):
            raise ShutOut
        return answer
