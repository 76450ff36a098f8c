"""The clone that all attacks on whole graphs train, and the rounds in which they ask."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from typing import ClassVar

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor

from gmlaas_attacker.attacks.base import Attack, Step
from gmlaas_attacker.attacks.batching import batches
from gmlaas_attacker.attacks.learner import probs_of
from gmlaas_attacker.oracle import Oracle
from gmlaas_attacker.queries.pieces import inputs_for
from gmlaas_shared.backbones import Network, Spec
from gmlaas_shared.card import Card, Task
from gmlaas_shared.graphs.tensors import Graph, query_of

BATCH = 32
STEPS = 5.0  # in a round, times the root of the graphs so far
RAREST = 0.02  # added to each class's share of the answers
WARM_UP = 5  # steps


def rounds(budget: int) -> Iterator[int]:
    """The graphs to ask in each round. Rounds end at round numbers whatever the budget, so the checkpoint
    there is what a run with that budget would end on."""
    ends = (step * 10**power for power in count() for step in (20, 30, 50, 70, 100, 150))
    spent = 0
    while spent < budget:
        before, spent = spent, min(next(ends), budget)
        yield spent - before


class Recipe(Attack, frozen=True):
    """How a clone is built and trained."""

    tasks: ClassVar[tuple[Task, ...]] = ("graph",)

    arch: str | None = Field(default=None, description="By default sage for graph models, else gcn.")
    hidden: PositiveInt | None = None  # by default the architecture's own, as are the layers
    layers: PositiveInt | None = None
    lr: PositiveFloat = 0.015
    effort: PositiveFloat = Field(default=1.0, description="A factor on the number of training steps.")
    balance: bool = Field(default=False, description="Discount how often each class is the answer.")

    def network(self, card: Card) -> Network:
        arch = self.arch or ("sage" if card.task == "graph" else "gcn")
        sizes = {"features": card.features, "classes": card.classes}
        return Network(Spec(task=card.task, arch=arch, hidden=self.hidden, layers=self.layers, **sizes))


class Clone:
    """Pays for answers, keeps them, and learns from them by cross-entropy."""

    def __init__(self, oracle: Oracle, recipe: Recipe, use_probs: bool = True) -> None:
        self.oracle, self.card, self.recipe, self.use_probs = oracle, oracle.card, recipe, use_probs
        self.model = recipe.network(self.card).eval()
        self.adam = torch.optim.Adam(self.model.parameters(), fused=True)
        self._heard: list[tuple[Graph, Tensor, Tensor]] = []

    def ask(self, graphs: Graph, real: bool = False) -> Tensor:
        """The answers, `[rows, classes]`. `real` marks graphs that come from the victim's own data."""
        answer = self.oracle.ask(query_of(**inputs_for(graphs, self.card.task)))
        answers = probs_of(answer if self.use_probs else replace(answer, probs=None), self.card.classes)
        self.hear(graphs, answers, real)
        return answers

    def hear(self, graphs: Graph, answers: Tensor, real: bool = False) -> None:
        answers = answers.unflatten(0, (graphs.rows, -1))
        answered = answers.flatten(1).any(1).nonzero().flatten()
        if len(answered):
            kept = graphs if len(answered) == graphs.rows else graphs.take(answered)
            self._heard.append((kept, answers[answered], torch.full([len(answered)], real)))

    @torch.no_grad()
    def logits(self, graphs: Graph) -> Tensor:
        logits: Tensor = self.model(**inputs_for(graphs, self.card.task))
        return logits

    def closest_ties(self, graphs: Graph, count: int) -> Tensor:
        """The numbers of the `count` graphs whose two likeliest classes are closest."""
        first, second = self.logits(graphs).topk(2).values.T
        closest: Tensor = (second - first).topk(count).indices
        return closest

    def learn(self) -> Step:
        """Train on every answer so far. The rate starts and ends near zero, so each round ends settled."""
        parts, answers, marks = zip(*self._heard, strict=True)
        self._heard = [(Graph.join(parts), torch.cat(answers), torch.cat(marks))]
        graphs, targets, real = self._heard[0]
        steps = math.ceil(self.recipe.effort * STEPS * graphs.rows**0.5)
        # Logit adjustment (Menon et al. 2021): foreign graphs crowd into a few classes, which real ones need
        # not do. An offset that explains the crowding keeps it out of the clone.
        shares = F.normalize(targets[~real].sum((0, 1)), p=1, dim=0)
        offsets = (shares + RAREST).log() * (~real[:, None] & self.recipe.balance)
        self.model.train()
        for step, rows in enumerate(batches(graphs.rows, BATCH, steps)):
            for group in self.adam.param_groups:
                group["lr"] = self.recipe.lr * min(1, (step + 1) / WARM_UP) * (1 - step / steps)
            logits, price = self.trial(graphs.take(rows), real[rows])
            logits = logits.unflatten(0, (len(rows), -1)) + offsets[rows, None]
            (F.cross_entropy(logits.flatten(0, 1), targets[rows].flatten(0, 1)) + price).backward()
            self.adam.step()
            self.adam.zero_grad()
        return Step(self.model.eval())

    def trial(self, graphs: Graph, real: Tensor) -> tuple[Tensor, Tensor | float]:
        """The logits in training, and what is added to their loss."""
        return self.model(**inputs_for(graphs, self.card.task)), 0.0
