"""Built-in networks that learn the same answers, of any kind and about any input, until one proves best."""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from gmlaas_attacker.oracle import Oracle
from gmlaas_attacker.queries.held_graph import around
from gmlaas_attacker.queries.rounds import few_rounds
from gmlaas_attacker.queries.targets import ask_wanted
from gmlaas_attacker.surrogates.building import build_network
from gmlaas_attacker.surrogates.minibatch import batches, refit
from gmlaas_attacker.surrogates.scales import InputScales
from gmlaas_shared.backbones import Network
from gmlaas_shared.card import Card
from gmlaas_shared.graphs.tensors import Graph

RATE = 0.01
DECAY = 0.05
HIDDEN = 32
BATCH = {"graph": 64, "node": 256, "link": 1024}  # rows
STEPS = {"graph": 8, "node": 6, "link": 4}  # in a round, times the root of the answers so far
WORK = 1e9  # in a round: steps, times the numbers that a step moves
DECIDED = 500  # the answers after which only the best network is trained
MEMORY = 0.7  # the share of a network's loss that is carried into the next round


def architectures(card: Card) -> list[str]:
    """Some sum over neighbours and some average, since each copies a victim of the other kind badly."""
    if card.edge_features:
        return ["gine"] if card.task == "graph" else ["gine", "sage"]
    if card.edge_types:
        return ["gine", "rgcn"] if card.task == "graph" else ["rgcn", "gine"]
    return ["gin", "sage"] if card.task == "graph" else ["gcn", "sage", "gine"]


class Entrant:
    """A network on standard inputs, and its loss on answers that it had not yet learned."""

    def __init__(self, card: Card, arch: str) -> None:
        self.model = build_network(card, arch, HIDDEN, embedded=True).eval()
        self.adam = torch.optim.AdamW(self.model.parameters(), weight_decay=DECAY, fused=True)
        self.loss = 0.0

    def train(self, graph: Graph, wanted: Tensor, order: Tensor) -> None:
        def loss_of(rows: Tensor) -> Tensor:
            return self.model.loss(_minibatch(graph, rows).logits(self.model), wanted[rows])

        self.model.train()
        refit(self.adam, loss_of, order, RATE)
        self.model.eval()


class Contest:
    """Every graph here has one row for each answer: by its `batch`, `targets` or `pairs`."""

    def __init__(self, card: Card, sample: Graph) -> None:
        """`sample` shows the scale of each column."""
        self._card, self._scales = card, InputScales(card, sample)
        self._entrants = [Entrant(card, arch) for arch in architectures(card)]  # the best first
        self._wanted = torch.empty(0, card.classes)

    @torch.no_grad()
    def logits(self, graph: Graph) -> Tensor:
        return self._scales.standard(graph).logits(self._entrants[0].model)

    def closest_ties(self, graph: Graph, count: int) -> Tensor:
        """The numbers of the `count` rows that are nearest to another answer. Values have no ties."""
        if self._card.kind == "values" or not len(self._wanted):
            return torch.arange(count)
        if self._card.kind == "labels":
            doubt = (-self.logits(graph).abs()).sigmoid().sum(1)
        else:
            first, second = self.logits(graph).topk(2).values.T
            doubt = second - first
        return doubt.topk(count).indices

    def learn(self, asked: Graph, fresh: Tensor) -> Network:
        """The best network. `asked` has every row so far, and `fresh` is what is wanted of the last ones."""
        graph, before = self._scales.standard(asked), len(self._wanted)
        self._wanted = torch.cat([self._wanted, fresh])
        answered = (~self._wanted.isnan().any(1)).nonzero().flatten()
        if not before:
            for entrant in self._entrants:
                entrant.model.standardise(fresh)
        elif len(self._entrants) > 1:
            self._judge(graph, answered[answered >= before])
        if before and len(answered) >= DECIDED:
            del self._entrants[1:]
        if len(answered):  # a tactic may have spent a small budget on its own queries
            order = answered[batches(len(answered), BATCH[self._card.task], self._steps(graph, answered))]
            for entrant in self._entrants:
                entrant.train(graph, self._wanted, order)
        return self._scales.folded(copy.deepcopy(self._entrants[0].model))

    @torch.no_grad()
    def _judge(self, graph: Graph, rows: Tensor) -> None:
        if len(rows):
            fresh = _minibatch(graph, rows)
            for entrant in self._entrants:
                loss = entrant.model.loss(fresh.logits(entrant.model), self._wanted[rows])
                entrant.loss = MEMORY * entrant.loss + len(rows) * float(loss)
            self._entrants.sort(key=lambda entrant: entrant.loss)

    def _steps(self, graph: Graph, rows: Tensor) -> int:
        """Fewer where each is slow, as on a dense graph."""
        task = self._card.task
        batch = _minibatch(graph, rows[: BATCH[task]])
        numbers = batch.x.numel() + HIDDEN * (batch.node_count + batch.edge_count)
        return math.ceil(min(STEPS[task] * len(rows) ** 0.5, WORK / numbers))


def in_rounds(
    oracle: Oracle,
    budget: int,
    draw: Callable[[int, Contest], Graph],
    sample: Graph,
    use_probs: bool = True,
) -> Iterator[Network]:
    """The best network after each round of asking about a graph with as many rows as `draw` is told."""
    contest, asked = Contest(oracle.card, sample), []
    for count in few_rounds(budget):
        asked.append(fresh := draw(count, contest))
        # Without `targets` on the server, `with_some_rows` has made every node one.
        sent = fresh if oracle.card.limits.targets else replace(fresh, targets=None)
        yield contest.learn(Graph.join(asked), ask_wanted(oracle, sent.query(), use_probs))


def _minibatch(graph: Graph, rows: Tensor) -> Graph:
    return around(graph, rows) if graph.batch is None else graph.take(rows)
