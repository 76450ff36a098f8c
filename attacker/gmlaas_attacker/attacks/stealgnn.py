"""StealGNN's three attacks."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Literal

import torch
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from gmlaas_attacker.attacks.base import Pool, Step
from gmlaas_attacker.attacks.generator import Generative, Generator, Graph
from gmlaas_attacker.attacks.learner import Descent, row_losses, target_of
from gmlaas_attacker.oracle import Oracle
from gmlaas_shared.backbones import Network
from gmlaas_shared.card import Card


@dataclass(frozen=True)
class Asked:
    """A graph that the victim has answered, and the noise that it came from."""

    noise: Tensor
    graph: Graph
    target: Tensor


class StealGnn(Generative, frozen=True):
    """StealGNN-style extraction (Zhuang et al., USENIX Security 2024).

    Surrogate steps, each on a newly generated and answered graph, alternate with generator steps. The three
    types differ in what the generator maximises. `structure` is `cosine` (-A) or `full` (-F).

    The authors released no code, and this follows descriptions of the paper, not its text. Known choices:
    - The generator is the one built for TRIDENT, so the two differ in method alone.
    - The `full` matrix gives edge probabilities, learned by a score-function gradient.
    - TRIDENT's budget ratio is available; `alpha=1` asks about whole graphs, as StealGNN does.
    """

    structure: Literal["cosine", "full"] = "cosine"
    generator_steps: NonNegativeInt = 2
    surrogate_steps: PositiveInt = 5

    def run(self, oracle: Oracle, budget: int, pool: Pool | None) -> Iterator[Step]:
        card = oracle.card
        generator = Generator(self, card, self.structure)
        surrogates = self.surrogates(card)
        learn = Descent((weight for model in surrogates for weight in model.parameters()), self.lr)
        explore = Descent(generator.parameters(), self.generator_lr)
        sizes = self.sizes(card, budget)
        while round_sizes := list(islice(sizes, self.surrogate_steps)):
            for rows in round_sizes:
                with torch.no_grad():
                    graph = generator(noise := generator.noise(), rows)
                asked = Asked(noise, graph, target_of(oracle.ask(graph.query())))
                outputs = [graph.logits(model) for model in surrogates]
                learn.step(
                    torch.stack([self.loss(out, row_losses(out, asked.target)) for out in outputs]).sum()
                )
                yield Step(surrogates[0])
            for _ in range(self.generator_steps):
                if (gain := self.gain(generator, surrogates, asked, oracle, sizes)) is not None:
                    explore.step(-gain)

    def surrogates(self, card: Card) -> list[Network]:
        return [self.surrogate(card)]

    def gain(
        self,
        generator: Generator,
        surrogates: list[Network],
        last: Asked,
        oracle: Oracle,
        sizes: Iterator[int],
    ) -> Tensor | None:
        """What the generator maximises, or None if `sizes` has no queries left for it."""
        raise NotImplementedError


class TypeI(StealGnn, frozen=True):
    """Type I: the generator maximises the surrogate's loss, by a zeroth-order estimate through the victim.

    Each generator step pays for the last graph again, moved along one random direction.
    """

    step: PositiveFloat = 0.1  # of the difference, as a share of the features' spread

    def gain(
        self,
        generator: Generator,
        surrogates: list[Network],
        last: Asked,
        oracle: Oracle,
        sizes: Iterator[int],
    ) -> Tensor | None:
        rows = len(last.target)
        if next(sizes, None) != rows:
            return None
        direction = torch.randn_like(last.graph.x)
        moved = replace(last.graph, x=last.graph.x + self.step * last.graph.x.std() * direction)
        with torch.no_grad():
            before = row_losses(last.graph.logits(surrogates[0]), last.target)
            rise = row_losses(moved.logits(surrogates[0]), target_of(oracle.ask(moved.query()))) - before
        graph = generator.again(last.noise, last.graph)
        slope = graph.per_node(rise)[:, None] / self.step * direction
        return (slope * graph.x).sum() / rows + graph.structure_gain(before)


class TypeII(StealGnn, frozen=True):
    """Type II: the same loss, with the last answer held fixed and the gradient through the surrogate only."""

    def gain(
        self,
        generator: Generator,
        surrogates: list[Network],
        last: Asked,
        oracle: Oracle,
        sizes: Iterator[int],
    ) -> Tensor | None:
        graph = generator.again(last.noise, last.graph)
        losses = row_losses(graph.logits(surrogates[0]), last.target)
        return losses.mean() + graph.structure_gain(losses)


class TypeIII(StealGnn, frozen=True):
    """Type III: two surrogates learn the answers, and the generator maximises their disagreement."""

    def surrogates(self, card: Card) -> list[Network]:
        return [self.surrogate(card), self.surrogate(card)]

    def gain(
        self,
        generator: Generator,
        surrogates: list[Network],
        last: Asked,
        oracle: Oracle,
        sizes: Iterator[int],
    ) -> Tensor | None:
        graph: Graph = generator(generator.noise(), len(last.target))
        first, second = (graph.logits(model).softmax(1) for model in surrogates)
        gaps = (first - second).abs().sum(1)
        return gaps.mean() + graph.structure_gain(gaps)
