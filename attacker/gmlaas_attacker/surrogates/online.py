"""The papers' way to train: one step on each answer, as it comes."""

from collections import deque
from typing import Any, NamedTuple

import torch
from pydantic import BaseModel, Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor
from torch.optim.optimizer import ParamsT

from gmlaas_attacker.queries.generated import Generated
from gmlaas_attacker.surrogates.building import build_network, layers_of
from gmlaas_shared.card import Card, Task
from gmlaas_shared.outputs import output_kind

MEMORY_BYTES = 2**30  # of features; past it the oldest queries are forgotten
BIAS_GAIN = 10  # a link model's bias must move by whole units, or the surrogate's threshold is wrong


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


class OnlineSettings(BaseModel, frozen=True):
    arch: str = Field(default="gcn", description="The surrogate's architecture.")
    hidden: PositiveInt = Field(default=64, description="The surrogate's width.")
    lr: PositiveFloat = Field(default=1e-3, description="The surrogate's learning rate.")
    # TRIDENT's paper sweeps this coefficient without defining it.
    entropy: NonNegativeFloat = Field(default=0.0, description="A reward for the surrogate's entropy.")

    def loss(self, logits: Tensor, row_losses: Tensor) -> Tensor:
        if not self.entropy:
            return row_losses.mean()
        log_probs = logits.log_softmax(1)
        return (row_losses + self.entropy * (log_probs.exp() * log_probs).sum(1)).mean()


class Example(NamedTuple):
    graph: Generated
    target: Tensor
    weights: Tensor  # of each row's loss


class OnlineTrainer:
    """Takes the one step on each answer that the papers describe.

    That is enough for a node model. A pair or a graph says too little for one step to absorb, so there it
    also reviews earlier answers, with weight decay and a rate that falls to zero as the budget runs out.
    """

    def __init__(self, settings: OnlineSettings, card: Card, budget: int, models: int = 1) -> None:
        self.models = [build_network(card, settings.arch, settings.hidden) for _ in range(models)]
        if card.task == "link":  # a pair tells too little to unlearn a random first layer of the usual size
            for model in self.models:
                for weight in layers_of(model)[0].parameters():
                    weight.detach().mul_(0.1)
        self._settings, self._kind, self._review = settings, output_kind(card), REVIEWS.get(card.task)
        self._budget, self._spent, self._bytes = budget, 0, 0
        self._examples: deque[Example] = deque()
        named = [pair for model in self.models for pair in model.named_parameters()]
        lr = settings.lr * (self._review.rate if self._review else 1)
        decay = self._review.decay if self._review else 0
        weights = [each for name, each in named if name != "bias"]
        biases = [each for name, each in named if name == "bias"]
        groups: list[dict[str, Any]] = [
            {"params": weights, "weight_decay": decay},
            {"params": biases, "lr": BIAS_GAIN * lr},
        ]
        self._descent = Descent(groups, lr)

    def row_losses(self, logits: Tensor, target: Tensor) -> Tensor:
        return self._kind.loss(logits, target, "none")

    def learn(self, graph: Generated, target: Tensor) -> None:
        example = Example(graph, target, torch.ones(len(target)))
        self.descend(self._loss(example), example)

    def descend(self, loss: Tensor, example: Example) -> None:
        """Step down `loss`, which the caller has worked out from `example`."""
        self._descent.step(loss)
        if self._review is None:
            return
        self._remember(example._replace(graph=example.graph.detached()))
        for _ in range(round(self._review.passes / self._review.queries)):
            chosen = torch.randperm(len(self._examples))[: self._review.queries].tolist()
            graphs, targets, weights = zip(*(self._examples[i] for i in chosen), strict=True)
            earlier = Example(Generated.join(graphs), torch.cat(targets), torch.cat(weights))
            self._descent.step(self._loss(earlier))
        self._spent += len(example.target)
        self._descent.slow_to(1 - self._spent / self._budget)

    def _loss(self, example: Example) -> Tensor:
        graph, target, weights = example
        outputs = [graph.logits(model) for model in self.models]
        losses = [self._settings.loss(out, self.row_losses(out, target) * weights) for out in outputs]
        return torch.stack(losses).sum()

    def _remember(self, example: Example) -> None:
        self._examples.append(example)
        self._bytes += example.graph.x.nbytes
        while self._bytes > MEMORY_BYTES and len(self._examples) > 1:
            self._bytes -= self._examples.popleft().graph.x.nbytes


class Descent:
    """Adam on one set of weights, untouched by losses that merely pass through them."""

    def __init__(self, weights: ParamsT, lr: float) -> None:
        """As for any optimiser, `weights` may be groups with a rate or a decay of their own."""
        self._adam = torch.optim.AdamW(weights, lr=lr, weight_decay=0.0, fused=True)
        self._weights = [weight for group in self._adam.param_groups for weight in group["params"]]
        self._rates = [group["lr"] for group in self._adam.param_groups]

    def slow_to(self, share: float) -> None:
        for group, rate in zip(self._adam.param_groups, self._rates, strict=True):
            group["lr"] = share * rate

    def step(self, loss: Tensor) -> None:
        self.measure(loss)
        self.apply()

    def measure(self, loss: Tensor) -> None:
        gradients = torch.autograd.grad(loss, self._weights, retain_graph=True, allow_unused=True)
        for weight, gradient in zip(self._weights, gradients, strict=True):
            weight.grad = None if gradient is None else gradient.contiguous()

    def apply(self) -> None:
        self._adam.step()
