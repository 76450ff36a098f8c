"""The Real Data baseline."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import cycle, islice

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor
from torch_geometric.utils import dropout_edge

from gmlaas_attacker.answers import answered_rows
from gmlaas_attacker.attacks import Attack, Pool, Situation, Step, Variant
from gmlaas_attacker.oracle import Oracle
from gmlaas_attacker.queries.edits import GraphSampler, varied
from gmlaas_attacker.queries.held_graph import ask_held, can_name_nodes, in_parts
from gmlaas_attacker.queries.targets import target_of
from gmlaas_attacker.surrogates.building import build_network
from gmlaas_attacker.surrogates.online import Descent, OnlineSettings
from gmlaas_attacker.surrogates.refitter import RefitSettings, Refitter
from gmlaas_shared.card import Card
from gmlaas_shared.errors import Unsupported
from gmlaas_shared.graphs.tensors import Graph
from gmlaas_shared.outputs import output_kind

EPOCHS = 200
FEW = 500  # queries, in an audit
VIEW_NODES = 1000
KEPT = 0.5  # of a view's edges and non-zero features


class RealData(OnlineSettings, Attack, frozen=True):
    """TRIDENT's Real Data baseline (C.4): hold the victim's graph, ask about it, and fit the answers.

    The paper's attacker asks about the training data. To be the upper bound that the paper intends, this one
    asks by id about every item outside the test set. On a node model it spends the rest of the budget on
    views of those nodes, each a random part with half its edges and features dropped. On a graph
    model it is `knockoff` on the victim's own graphs, and `epochs` scales the number of training steps.
    Where the server takes neither ids nor targets, it sends the graph without any test nodes.
    """

    summary = "asks about all real items outside the test set"
    knowledge = "real data"
    tasks = ("node", "link", "graph")

    lr: PositiveFloat = Field(default=1e-2, description="The surrogate's learning rate.")
    epochs: PositiveInt = Field(default=EPOCHS, description="Passes over the answers.")

    @classmethod
    def variants(cls, situation: Situation) -> Iterator[Variant]:
        # It saves one surrogate, at its end. On the other tasks, `active` shows what a few queries give.
        few = situation.task == "link" and situation.budget > FEW
        if few:
            yield Variant(", few", max_queries=FEW, also_on_labels=True)
        yield Variant(also_on_labels=situation.task == "link" and not few)

    def check(self, name: str, card: Card, pool: Pool | None) -> None:
        super().check(name, card, pool)
        if card.task == "graph" and self.entropy:
            raise Unsupported(f"{name} has no entropy term on graph models")

    def run(self, oracle: Oracle, budget: int, pool: Pool | None) -> Iterator[Step]:
        assert pool is not None
        card = oracle.card
        if card.task == "graph":
            effort = self.epochs / EPOCHS
            settings = RefitSettings(arch=self.arch, hidden=self.hidden, lr=self.lr, effort=effort)
            refitter, sampler = Refitter(oracle, settings), GraphSampler(pool.graph, varied)
            yield from map(Step, refitter.in_rounds(sampler.draw, budget))
            return
        graph, target = _ask_items(oracle, pool, budget)
        views = cycle(_ask_views(oracle, pool, budget - len(target)) if card.task == "node" else [])
        surrogate = build_network(card, self.arch, self.hidden)
        descent = Descent(surrogate.parameters(), self.lr)
        for _ in range(self.epochs):
            parts = [(graph.logits(surrogate), target)]
            parts += [(view.logits(surrogate), answers) for view, answers in islice(views, 2)]
            logits, answers = map(torch.cat, zip(*parts, strict=True))
            descent.step(self.loss(logits, output_kind(card).loss(logits, answers, "none")))
        yield Step(surrogate)


def _ask_items(oracle: Oracle, pool: Pool, budget: int) -> tuple[Graph, Tensor]:
    """A graph whose rows were asked, and their answers."""
    items = pool.sample(budget)
    if oracle.card.task == "link" or can_name_nodes(oracle.card):
        return pool.with_rows(items), target_of(ask_held(oracle, pool.with_rows(items)))
    sent = in_parts(pool, [len(items)], oracle.card.limits)
    return sent, target_of(oracle.ask(sent.query()))


def _ask_views(oracle: Oracle, pool: Pool, budget: int) -> list[tuple[Graph, Tensor]]:
    views = []
    while budget:
        size = min(budget, VIEW_NODES, oracle.card.limits.max_rows)
        view = pool.graph.subgraph(pool.sample(size))
        x = torch.dropout(view.x, 1 - KEPT, train=True)
        edge_index, _ = dropout_edge(view.edge_index, 1 - KEPT, force_undirected=True)
        view = replace(view.with_edges(edge_index), x=x)
        answer = oracle.ask(view.query())
        if not answered_rows(answer).any():
            break
        views.append((view, target_of(answer)))
        budget -= view.rows
    return views
