"""The Real Data baseline."""

from collections.abc import Iterator

import torch
from pydantic import PositiveFloat, PositiveInt

from gmlaas_attacker.attacks.base import Pool, Step
from gmlaas_attacker.attacks.learner import Descent, Learner, row_losses, target_of
from gmlaas_attacker.oracle import Oracle
from gmlaas_shared.query import Query


class RealData(Learner, frozen=True):
    """TRIDENT's Real Data baseline (C.4): hold the victim's graph, ask about it by id, and fit the answers.

    The paper's attacker asks about the training data. This one asks about every item outside the test set,
    in random order, as far as the budget goes, which makes it the upper bound that the paper intends.
    """

    knowledge = "real data"

    lr: PositiveFloat = 1e-2
    epochs: PositiveInt = 200

    def run(self, oracle: Oracle, budget: int, pool: Pool | None) -> Iterator[Step]:
        assert pool is not None
        items = pool.rows[..., torch.randperm(pool.rows.shape[-1])[:budget]]
        pairs = items if oracle.card.task == "link" else None
        target = target_of(
            oracle.ask(Query(nodes=items.numpy()) if pairs is None else Query(pairs=pairs.numpy()))
        )
        surrogate = self.surrogate(oracle.card, dropout=0.5)
        learn = Descent(surrogate.parameters(), self.lr)
        for _ in range(self.epochs):
            logits = surrogate(pool.x, pool.edge_index, pairs=pairs)
            logits = logits[items] if pairs is None else logits
            learn.step(self.loss(logits, row_losses(logits, target)))
        yield Step(surrogate)
