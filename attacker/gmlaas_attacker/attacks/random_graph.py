"""The Random Graph baseline."""

from collections.abc import Iterator

import torch
from pydantic import NonNegativeFloat

from gmlaas_attacker.attacks.base import Pool, Step
from gmlaas_attacker.attacks.cloning.synthetic import random_graphs
from gmlaas_attacker.attacks.learner import Synthesizer, target_of
from gmlaas_attacker.attacks.student import Student
from gmlaas_attacker.attacks.synthetic import Anchors, Generated, node_count, random_pairs, undirected
from gmlaas_attacker.oracle import Oracle
from gmlaas_shared.card import Card


class RandomGraph(Synthesizer, frozen=True):
    """TRIDENT's Random Graph baseline (C.4): one surrogate step on each freshly drawn graph, no generator.

    The paper does not say how the graphs are drawn. Here features are Gaussian, and edges independent with
    a mean of `degree` per node. A graph model gets the random graphs that TRIDENT's generator starts from.
    It has TRIDENT's budget ratio too, and on link and graph models its review of answers (`Student`).
    """

    summary = "asks about random graphs, and takes one step on each"

    degree: NonNegativeFloat = 1.0

    def run(self, oracle: Oracle, budget: int, pool: Pool | None) -> Iterator[Step]:
        card = oracle.card
        student, anchors = Student(self, card, budget), Anchors(card)
        for rows in self.sizes(card, budget):
            graph = self._draw(card, rows, anchors)
            student.learn(graph, target_of(oracle.ask(graph.query())))
            yield Step(student.models[0])

    def _draw(self, card: Card, rows: int, anchors: Anchors) -> Generated:
        if card.task == "graph":
            graphs = random_graphs(rows, card)
            return Generated(graphs.x, graphs.edge_index, batch=graphs.owners)
        nodes = node_count(card, rows)
        x = self.to_features(anchors(torch.randn(nodes, card.features)), card)
        edge_index = undirected(torch.rand(nodes, nodes) * (nodes - 1) < self.degree)
        return Generated(x, edge_index, pairs=random_pairs(card, rows))
