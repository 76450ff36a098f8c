"""A built-in network that is refitted on every answer so far, which are about whole graphs or pieces."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Self

import torch
import torch.nn.functional as F
from pydantic import BaseModel, Field, PositiveFloat, PositiveInt
from torch import Tensor

from gmlaas_attacker.oracle import Oracle
from gmlaas_attacker.queries.pieces import with_rows
from gmlaas_attacker.queries.rounds import rounds
from gmlaas_attacker.queries.targets import ask_probs
from gmlaas_attacker.surrogates.building import build_network
from gmlaas_attacker.surrogates.minibatch import batches, refit
from gmlaas_shared.backbones import Network
from gmlaas_shared.graphs.tensors import Graph
from gmlaas_shared.outputs import output_kind

BATCH = 32
STEPS = 5.0  # in a round, times the root of the graphs so far
RAREST = 0.02  # added to each class's share of the answers


class RefitSettings(BaseModel, frozen=True):
    arch: str | None = Field(default=None, description="By default sage for graph models, else gcn.")
    hidden: PositiveInt | None = Field(default=None, description="Width. By default the architecture's own.")
    layers: PositiveInt | None = Field(default=None, description="Depth. By default the architecture's own.")
    lr: PositiveFloat = Field(default=0.015, description="The highest learning rate in a round.")
    effort: PositiveFloat = Field(default=1.0, description="A factor on the number of training steps.")
    balance: bool = Field(default=False, description="Discount how often each class is the answer.")


class Refitter:
    """Pays for answers, keeps them, and trains `model` on them."""

    def __init__(self, oracle: Oracle, settings: RefitSettings, use_probs: bool = True) -> None:
        self.oracle, self.card, self.settings, self.use_probs = oracle, oracle.card, settings, use_probs
        self.model = build_network(self.card, settings.arch, settings.hidden, settings.layers).eval()
        self.adam = torch.optim.Adam(self.model.parameters(), fused=True)
        self._kept: list[tuple[Graph, Tensor, Tensor]] = []

    def in_rounds(self, draw: Callable[[int], Graph], budget: int) -> Iterator[Network]:
        """The surrogate after each round of asking about as many graphs as `draw` is told to give."""
        for count in rounds(budget):
            self.ask(draw(count))
            yield self.learn()

    def ask(self, graphs: Graph, real: bool = False, shared_with: Sequence[Self] = ()) -> Tensor:
        """The answers, `[rows, classes]`. `real` marks graphs that come from the victim's own data."""
        answers = ask_probs(self.oracle, with_rows(graphs, self.card.task).query(), self.use_probs)
        by_graph = answers.unflatten(0, (graphs.rows, -1))
        answered = by_graph.flatten(1).any(1).nonzero().flatten()
        if len(answered):
            kept = graphs if len(answered) == graphs.rows else graphs.take(answered)
            for refitter in (self, *shared_with):
                refitter._kept.append((kept, by_graph[answered], torch.full([len(answered)], real)))
        return answers

    @torch.no_grad()
    def logits(self, graphs: Graph) -> Tensor:
        return with_rows(graphs, self.card.task).logits(self.model)

    def closest_ties(self, graphs: Graph, count: int) -> Tensor:
        """The numbers of the `count` graphs whose two likeliest classes are closest."""
        first, second = self.logits(graphs).topk(2).values.T
        closest: Tensor = (second - first).topk(count).indices
        return closest

    def learn(self) -> Network:
        parts, answers, marks = zip(*self._kept, strict=True)
        self._kept = [(Graph.join(parts), torch.cat(answers), torch.cat(marks))]
        graphs, targets, real = self._kept[0]
        # Logit adjustment (Menon et al. 2021): foreign graphs crowd into a few classes, which real ones need
        # not do. An offset that explains the crowding keeps it out of the surrogate.
        shares = F.normalize(targets[~real].sum((0, 1)), p=1, dim=0)
        offsets = (shares + RAREST).log() * (~real[:, None] & self.settings.balance)

        def loss_of(rows: Tensor) -> Tensor:
            logits, penalty = self.forward(graphs.take(rows), real[rows])
            logits = logits.unflatten(0, (len(rows), -1)) + offsets[rows, None]
            return output_kind(self.card).loss(logits.flatten(0, 1), targets[rows].flatten(0, 1)) + penalty

        steps = math.ceil(self.settings.effort * STEPS * graphs.rows**0.5)
        self.model.train()
        refit(self.adam, loss_of, batches(graphs.rows, BATCH, steps), self.settings.lr)
        return self.model.eval()

    def forward(self, graphs: Graph, real: Tensor) -> tuple[Tensor, Tensor | float]:
        """The logits in training, and what is added to their loss."""
        return with_rows(graphs, self.card.task).logits(self.model), 0.0
