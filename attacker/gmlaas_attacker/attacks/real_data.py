"""The Real Data baseline."""

from collections.abc import Iterator
from itertools import cycle, islice

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor
from torch_geometric.utils import dropout_edge, subgraph

from gmlaas_attacker.answers import answered_rows
from gmlaas_attacker.attacks.base import Pool, Situation, Step, Variant
from gmlaas_attacker.attacks.cloning.knockoff import Knockoff
from gmlaas_attacker.attacks.holding import ask_pairs, in_parts
from gmlaas_attacker.attacks.learner import Descent, Learner, row_losses, target_of
from gmlaas_attacker.attacks.synthetic import Generated
from gmlaas_attacker.oracle import Oracle
from gmlaas_shared.card import Card
from gmlaas_shared.errors import GmlaasError
from gmlaas_shared.graphs.tensors import query_of

EPOCHS = 200
VIEW_NODES = 1000
KEPT = 0.5  # of a view's edges and non-zero features


class RealData(Learner, frozen=True):
    """TRIDENT's Real Data baseline (C.4): hold the victim's graph, ask about it, and fit the answers.

    The paper's attacker asks about the training data. To be the upper bound that the paper intends, this one
    asks by id about every item outside the test set. On a node model it spends the rest of the budget on
    views of those nodes, each a random part with half its edges and features dropped. On a graph
    model it is `knockoff` on the victim's own graphs, and `epochs` scales the number of training steps.
    Where the server answers no ids, it sends the graph instead, without any test nodes.
    """

    summary = "asks about all real items outside the test set"
    knowledge = "real data"

    lr: PositiveFloat = 1e-2
    epochs: PositiveInt = EPOCHS

    @classmethod
    def variants(cls, situation: Situation) -> Iterator[Variant]:
        few = situation.task == "link" and situation.budget > 500
        if few:
            yield Variant(", few", max_queries=500, also_on_labels=True)
        yield Variant(also_on_labels=situation.task == "link" and not few)

    def check(self, name: str, card: Card, pool: Pool | None) -> None:
        super().check(name, card, pool)
        if card.task == "graph" and self.entropy:
            raise GmlaasError(f"{name} has no entropy term on graph models")

    def run(self, oracle: Oracle, budget: int, pool: Pool | None) -> Iterator[Step]:
        assert pool is not None
        card = oracle.card
        if card.task == "graph":
            knockoff = Knockoff(arch=self.arch, hidden=self.hidden, lr=self.lr, effort=self.epochs / EPOCHS)
            yield from knockoff.run(oracle, budget, pool)
            return
        items = pool.rows[..., torch.randperm(pool.rows.shape[-1])[:budget]]
        whole = Generated(pool.x, pool.edge_index, pairs=items if card.task == "link" else None)
        if card.task == "link":
            target = target_of(ask_pairs(oracle, pool, items))
        elif card.hosted_nodes:
            target = target_of(oracle.ask(query_of(nodes=items)))
        else:
            sent = in_parts(pool, [len(items)], card.limits)
            whole, items = Generated(sent.x, sent.edge_index), sent.rows
            target = target_of(oracle.ask(whole.query()))

        views, left = [], (budget - len(target)) * (card.task == "node")
        while left:
            view = _view(pool, min(left, VIEW_NODES, card.limits.max_rows))
            if not answered_rows(answer := oracle.ask(view.query())).any():
                break
            views.append((view, target_of(answer)))
            left -= len(view.x)

        surrogate = self.surrogate(card)
        learn, next_view = Descent(surrogate.parameters(), self.lr), cycle(views)
        for _ in range(self.epochs):
            logits = whole.logits(surrogate)
            batches: list[tuple[Tensor, Tensor]] = [
                (logits if card.task == "link" else logits[items], target)
            ]
            batches += [(view.logits(surrogate), answers) for view, answers in islice(next_view, 2)]
            logits, answers = map(torch.cat, zip(*batches, strict=True))
            learn.step(self.loss(logits, row_losses(logits, answers)))
        yield Step(surrogate)


def _view(pool: Pool, size: int) -> Generated:
    nodes = pool.rows[torch.randperm(len(pool.rows))[:size]]
    edges, _ = subgraph(nodes, pool.edge_index, relabel_nodes=True, num_nodes=len(pool.x))
    x = torch.dropout(pool.x[nodes], 1 - KEPT, train=True)
    return Generated(x, dropout_edge(edges, 1 - KEPT, force_undirected=True)[0])
