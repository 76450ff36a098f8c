"""The Random Graph baseline."""

from collections.abc import Iterator

import torch
from pydantic import NonNegativeFloat

from gmlaas_attacker.attacks.base import Pool, Step
from gmlaas_attacker.attacks.generator import Anchors, Graph, node_count, random_pairs, undirected
from gmlaas_attacker.attacks.learner import Descent, Synthesizer, row_losses, target_of
from gmlaas_attacker.oracle import Oracle


class RandomGraph(Synthesizer, frozen=True):
    """TRIDENT's Random Graph baseline (C.4): one surrogate step on each freshly drawn graph, no generator.

    The paper does not say how the graphs are drawn. Here features are Gaussian, and edges independent with
    a mean of `degree` per node. It has TRIDENT's budget ratio too.
    """

    degree: NonNegativeFloat = 1.0

    def run(self, oracle: Oracle, budget: int, pool: Pool | None) -> Iterator[Step]:
        card = oracle.card
        surrogate = self.surrogate(card)
        learn = Descent(surrogate.parameters(), self.lr)
        anchors = Anchors(card, self.graph_size(card)).requires_grad_(False)
        for rows in self.sizes(card, budget):
            nodes = node_count(card, rows)
            x = self.to_features(anchors(torch.randn(nodes, card.features)), card)
            graph = Graph(
                x, undirected(torch.rand(nodes, nodes) * (nodes - 1) < self.degree), random_pairs(card, rows)
            )
            target = target_of(oracle.ask(graph.query()))
            logits = graph.logits(surrogate)
            learn.step(self.loss(logits, row_losses(logits, target)))
            yield Step(surrogate)
