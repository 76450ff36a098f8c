"""Extraction with made-up inputs that have the statistics of real ones."""

from collections.abc import Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt
from torch import Tensor

from gmlaas_attacker.attacks import (
    EVERY_INPUT,
    EVERY_KIND,
    Pool,
    Situation,
    Step,
    Variant,
    is_plain_classifier,
)
from gmlaas_attacker.oracle import Oracle
from gmlaas_attacker.queries.matched_graphs import MatchedGraphs
from gmlaas_attacker.queries.probes import NODES, AnsweredProbes, loops
from gmlaas_attacker.queries.rounds import rounds
from gmlaas_attacker.queries.statistics import Statistics
from gmlaas_attacker.queries.targets import ask_probs
from gmlaas_attacker.surrogates.forgeries import learn_forgeries
from gmlaas_attacker.surrogates.low_rank.flips import Flips
from gmlaas_attacker.surrogates.low_rank.model import LowRankSurrogate
from gmlaas_attacker.surrogates.low_rank.trainer import LowRankTrainer
from gmlaas_attacker.tactics.base import Paced
from gmlaas_attacker.tactics.relay import Relay
from gmlaas_shared.backbones.adjacency import Adjacency
from gmlaas_shared.card import Card
from gmlaas_shared.graphs.tensors import Graph

FITS = 2  # per round: these rounds are fewer than `boundary`'s


class Mimic(Paced, frozen=True):
    """Ask about forged graphs or neighbourhoods. The pool serves only to measure their `Statistics`."""

    summary = "forges inputs with the data's statistics"
    knowledge = "statistics"
    tasks = ("node", "graph")
    kinds = EVERY_KIND
    inputs = EVERY_INPUT

    nodes: PositiveInt = Field(default=1, description="In a neighbourhood, at most. Lone nodes teach most.")

    @classmethod
    def variants(cls, situation: Situation) -> Iterator[Variant]:
        if situation.task in cls.tasks:
            yield Variant(also_on_labels=True)

    def run(self, oracle: Oracle, budget: int, pool: Pool | None) -> Iterator[Step]:
        assert pool is not None
        card, paced = oracle.card, Relay(oracle, budget, self.rows)
        if card.task == "graph" or not is_plain_classifier(card):
            return map(Step, learn_forgeries(paced, budget, pool, self.nodes))
        known = Statistics.of(pool, min(self.nodes, card.limits.max_rows))
        matched, mean = MatchedGraphs(known, card), known.frequencies[0] * known.values.mean(0)
        return _learn_nodes(paced, map(matched.draw_nodes, rounds(budget)), mean)


class OffMean(LowRankSurrogate):
    """The direction that it keeps apart is the features' mean. Real nodes differ from that mean along the
    victim's weights far more than forged ones, so the stretch of all the others matters more here."""

    def __init__(self, card: Card, first: AnsweredProbes, mean: Tensor) -> None:
        super().__init__(card, float(first.scale[0]), first)
        self._mean = F.normalize(mean, dim=0)[:, None]
        self._offset = max(16.0, float(mean.norm()) / self.unit)

    def centred(self) -> Tensor:
        return self.directions - self._mean * (self._mean.T @ self.directions)

    def projection(self, stretch: float = 1.0) -> Tensor:
        return (stretch * self.centred() + self._mean * self.flat / self._offset) / self.unit


def _learn_nodes(oracle: Oracle, drawn: Iterator[Graph], mean: Tensor) -> Iterator[Step]:
    """`boundary`'s trainer, with each answered node standing alone with its propagated features."""
    evidence = _answered(oracle, next(drawn))
    surrogate = OffMean(oracle.card, evidence, mean)
    trainer = LowRankTrainer(surrogate)
    while True:
        flips = Flips(oracle.card.classes, len(evidence))
        for _ in range(FITS):
            trainer.fit(evidence, flips)
        yield Step(surrogate.network())
        if (graphs := next(drawn, None)) is None:
            return
        fresh = _answered(oracle, graphs, surrogate.unit)
        mistakes = ((surrogate.logits(fresh).argmax(-1) != fresh.labels) & fresh.asked).sum(1)
        evidence = AnsweredProbes.join([evidence, fresh])
        surrogate.credit(mistakes, torch.ones(len(evidence)))


def _answered(oracle: Oracle, graphs: Graph, unit: float | None = None) -> AnsweredProbes:
    nodes = graphs.node_count
    looped = torch.cat([graphs.edge_index, torch.arange(nodes).expand(2, -1)], 1)
    adjacency = Adjacency(looped[0], looped[1], nodes).normalised()
    x = adjacency @ (adjacency @ graphs.x)

    def probes(rows: Tensor) -> Tensor:
        return F.pad(rows, (0, 0, 0, -nodes % NODES)).view(-1, NODES, rows.shape[1])

    answers = probes(ask_probs(oracle, replace(graphs, batch=None).query()))
    scale = torch.full((len(answers), 1, 1), unit or float(x.var(0, correction=0).mean().sqrt()) or 1.0)
    evidence = AnsweredProbes(probes(x), loops(len(answers)), scale, answers)
    return evidence[evidence.answered]
