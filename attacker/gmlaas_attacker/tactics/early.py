"""Keeping only the answers that came before the server turned."""

from collections.abc import Iterator

import numpy as np
from pydantic import Field, PositiveInt

from gmlaas_attacker.answers import has_guesses, part
from gmlaas_attacker.attacks import Pool, Situation, Variant
from gmlaas_attacker.oracle import Oracle
from gmlaas_attacker.tactics.base import Tactic
from gmlaas_attacker.tactics.relay import ROUNDING, Relay, side_by_side
from gmlaas_attacker.transports.splitting import node_groups, part_of
from gmlaas_shared.query import Answer, Query

SENTINELS = 4
FORMS_QUERIES = 3000  # in an audit, as many as the forms attacks get by themselves


class Early(Tactic, frozen=True):
    """Repeat a few earlier queries in every request. If their answers have changed, discard the whole
    reply and send it again, which on a keyring goes to the next key. Stop when that no longer helps.

    It cannot notice a server that answers falsely from the first request on.
    """

    summary = "drops a key's answers once they change"

    patience: PositiveInt = Field(default=20, description="Changed replies in a row, ideally one per key.")

    @classmethod
    def variants(cls, situation: Situation) -> Iterator[Variant]:
        if not situation.judges_keys:
            return
        patience = {"patience": situation.keys}
        yield Variant(" boundary", {"method": "boundary", "settings": {"in_range": True}, **patience})
        if situation.task != "link":
            yield Variant(" mimic", patience)
        if situation.task == "node":
            yield Variant(
                " forms-statistics", {"method": "forms-statistics", **patience}, max_queries=FORMS_QUERIES
            )

    def relay(self, oracle: Oracle, budget: int, pool: Pool | None) -> Relay:
        return EarlyRelay(oracle, budget, self)


class EarlyRelay(Relay):
    def __init__(self, oracle: Oracle, budget: int, settings: Early) -> None:
        super().__init__(oracle, budget, settings.rows)
        self._patience = settings.patience
        self._sentinels: list[tuple[Query, Answer]] = []

    def send(self, request: Query) -> Answer | None:
        watched = side_by_side([request, *(query for query, _ in self._sentinels)])
        for _ in range(self._patience):
            if (answer := self.pay(watched)) is None:
                break
            if has_guesses(answer):  # the sentinels come last, so there is nothing to compare
                return part(answer, slice(request.rows))
            if self._unchanged(part(answer, slice(request.rows, None))):
                self._recruit(request, answer)
                return part(answer, slice(request.rows))
        return None

    def _unchanged(self, now: Answer) -> bool:
        start = 0
        for query, before in self._sentinels:
            again = part(now, slice(start, start + query.rows))
            start += query.rows
            for name, old in before.arrays().items():
                if np.abs(again.arrays()[name] - old).max() > ROUNDING * _size(before):
                    return False
        return True

    def _recruit(self, request: Query, answer: Answer) -> None:
        """Consider the request's smallest graph. Sentinels are cheap, and differ in label where they can."""
        groups = node_groups(request)
        rows, query = part_of(request, groups == np.bincount(groups).argmin())
        if not len(rows):
            return
        known = sorted([*self._sentinels, (query, part(answer, rows))], key=lambda each: each[0].rows)
        labels = [answer.labels[0].tolist() for _, answer in known]
        ranks = sorted(range(len(known)), key=lambda i: labels[:i].count(labels[i]))
        self._sentinels = [known[i] for i in ranks[:SENTINELS]]


def _size(answer: Answer) -> float:
    """Rounding grows with a value, which may be in any unit."""
    return 1.0 if answer.values is None else float(np.abs(answer.values).max())
