"""Spending all that some keys allow, even where the attack's own queries do not fit what they have left."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import astuple

from gmlaas_attacker.oracle import Cost, Transport, with_limits
from gmlaas_attacker.queries.pieces import NODES
from gmlaas_attacker.transports.keyring import Keyring
from gmlaas_attacker.transports.splitting import join_answers, split_to_limits
from gmlaas_shared.errors import BudgetSpent, TooLarge
from gmlaas_shared.query import Answer, Query


class ResplittingKeyring(Keyring):
    """Keys that split a request which none of them can pay for, until the parts fit.

    Connected nodes cannot be split without changing their answers. They are sent without their edges, and
    the attack learns from those answers as if it had sent the edges.
    """

    def __init__(self, transports: Sequence[Transport]) -> None:
        super().__init__(transports)
        limits = transports[0].card.limits
        self._max_rows = min(limits.max_rows, limits.budget or limits.max_rows)
        # Attacks may ask about a whole piece of a graph, since `send` cuts what is too large.
        self.card = with_limits(self.card, max_rows=max(self.card.limits.max_rows, NODES))

    def send(self, query: Query, idempotency_key: str) -> tuple[Answer, Cost]:
        if query.rows == 1:
            return super().send(query, idempotency_key)
        if query.rows <= self._max_rows:
            with suppress(BudgetSpent):  # several keys may still have room for a part each
                return super().send(query, idempotency_key)
        smaller = self.card.limits.model_copy(update={"max_rows": query.rows - 1})
        try:
            parts = list(split_to_limits(query, smaller))
        except TooLarge:
            return self.send(Query(query.x, targets=query.targets), idempotency_key)  # no edges, on purpose
        answers, costs = [], []
        for number, (rows, part) in enumerate(parts):
            answer, cost = self.send(part, f"{number}.{idempotency_key}")
            answers.append((rows, answer))
            costs.append(astuple(cost))
        return join_answers(answers), Cost(*map(sum, zip(*costs, strict=True)))
