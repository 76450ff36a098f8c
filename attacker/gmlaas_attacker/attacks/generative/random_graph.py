"""The Random Graph baseline."""

from collections.abc import Iterator

import torch
from pydantic import Field, NonNegativeFloat

from gmlaas_attacker.attacks import Pool, Step
from gmlaas_attacker.attacks.generative.base import SyntheticAttack
from gmlaas_attacker.oracle import Oracle
from gmlaas_attacker.queries.generated import FeatureMap, Generated, node_count, random_pairs, undirected
from gmlaas_attacker.queries.random_graphs import random_graphs
from gmlaas_attacker.queries.targets import target_of
from gmlaas_attacker.surrogates.online import OnlineTrainer
from gmlaas_shared.card import Card


class RandomGraph(SyntheticAttack, frozen=True):
    """TRIDENT's Random Graph baseline (C.4): one surrogate step on each freshly drawn graph, no generator.

    The paper does not say how the graphs are drawn. Here features are Gaussian, and edges independent with
    a mean of `degree` per node. A graph model gets the random graphs that TRIDENT's generator starts from.
    It has TRIDENT's budget ratio too, and on link and graph models its review of answers (`OnlineTrainer`).
    """

    summary = "asks about random graphs, and takes one step on each"

    degree: NonNegativeFloat = Field(default=1.0, description="The mean number of a node's edges.")

    def run(self, oracle: Oracle, budget: int, pool: Pool | None) -> Iterator[Step]:
        card = oracle.card
        trainer, to_features = OnlineTrainer(self, card, budget), FeatureMap(card, self.scale, self.offset)
        for rows in self.sizes(card, budget):
            graph = self._draw(card, rows, to_features)
            trainer.learn(graph, target_of(oracle.ask(graph.query())))
            yield Step(trainer.models[0])

    def _draw(self, card: Card, rows: int, to_features: FeatureMap) -> Generated:
        if card.task == "graph":
            return Generated(**random_graphs(rows, card).arrays(), again=None)
        nodes = node_count(card, rows)
        x = to_features(torch.randn(nodes, card.features))
        edge_index = undirected(torch.rand(nodes, nodes) * (nodes - 1) < self.degree)
        return Generated(x, edge_index, pairs=random_pairs(card, rows))
