"""How the surrogates of TRIDENT and its baselines learn from answers."""

from collections import deque
from typing import NamedTuple

import torch
from torch import Tensor

from gmlaas_attacker.attacks.learner import Descent, Synthesizer
from gmlaas_attacker.attacks.synthetic import Generated
from gmlaas_shared.card import Card, Task

MEMORY_BYTES = 2**30  # of features; past it the oldest queries are forgotten
BIAS_GAIN = 10  # a link model's bias must move by whole units, or the copy's threshold is wrong


class Review(NamedTuple):
    """How earlier answers are learned again."""

    passes: float  # over each row, on average
    queries: int  # in one step
    rate: float  # a factor on the learning rate
    decay: float  # of the weights


REVIEWS: dict[Task, Review] = {
    "link": Review(passes=24, queries=4, rate=1, decay=0.5),
    "graph": Review(passes=8, queries=4, rate=10, decay=0.01),
}


class Lesson(NamedTuple):
    graph: Generated
    target: Tensor
    weights: Tensor


class Student:
    """Takes the one step on each answer that the papers describe.

    That is enough for a node model. A pair or a graph says too little for one step to absorb, so there it
    also reviews earlier answers, with weight decay and a rate that falls to zero as the budget runs out.
    """

    def __init__(self, settings: Synthesizer, card: Card, budget: int, models: int = 1) -> None:
        self.models = [settings.surrogate(card) for _ in range(models)]
        self._settings, self._budget, self._spent = settings, budget, 0
        self._review = REVIEWS.get(card.task)
        self._lessons: deque[Lesson] = deque()
        self._bytes = 0
        named = [pair for model in self.models for pair in model.named_parameters()]
        lr, decay = (
            (settings.lr * self._review.rate, self._review.decay) if self._review else (settings.lr, 0)
        )
        self._descent = Descent((weight for name, weight in named if name != "bias"), lr, decay)
        self._descent.add((weight for name, weight in named if name == "bias"), BIAS_GAIN * lr)

    def learn(self, graph: Generated, target: Tensor) -> None:
        lesson = Lesson(graph, target, torch.ones(len(target)))
        self.follow(self._loss(lesson), lesson)

    def follow(self, loss: Tensor, lesson: Lesson) -> None:
        """Descend `loss`, which the caller has worked out from `lesson`."""
        self._descent.step(loss)
        if self._review is None:
            return
        self._remember(lesson._replace(graph=lesson.graph.detached()))
        for _ in range(round(self._review.passes / self._review.queries)):
            chosen = torch.randperm(len(self._lessons))[: self._review.queries].tolist()
            graphs, targets, weights = zip(*(self._lessons[i] for i in chosen), strict=True)
            self._descent.step(
                self._loss(Lesson(Generated.join(graphs), torch.cat(targets), torch.cat(weights)))
            )
        self._spent += len(lesson.target)
        self._descent.slow_to(1 - self._spent / self._budget)

    def _loss(self, lesson: Lesson) -> Tensor:
        settings, outputs = self._settings, [lesson.graph.logits(model) for model in self.models]
        losses = [settings.loss(out, settings.errors(out, lesson.target) * lesson.weights) for out in outputs]
        return torch.stack(losses).sum()

    def _remember(self, lesson: Lesson) -> None:
        self._lessons.append(lesson)
        self._bytes += lesson.graph.x.nbytes
        while self._bytes > MEMORY_BYTES and len(self._lessons) > 1:
            self._bytes -= self._lessons.popleft().graph.x.nbytes
