"""StealGNN's three attacks."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import ClassVar, Literal

import torch
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from gmlaas_attacker.attacks.base import Pool, Step
from gmlaas_attacker.attacks.generator import Generative
from gmlaas_attacker.attacks.learner import Descent, row_losses, target_of
from gmlaas_attacker.attacks.student import Student
from gmlaas_attacker.attacks.synthetic import Generated
from gmlaas_attacker.oracle import Oracle
from gmlaas_shared.backbones import Network


@dataclass(frozen=True)
class Round:
    """What a generator step can draw on."""

    generate: Callable[[int], Generated]
    surrogates: list[Network]
    graph: Generated  # the last one asked, and its answer
    target: Tensor
    ask: Callable[[Generated], Tensor | None]  # pays for as many rows again, if the budget has them

    def graph_again(self) -> Generated:
        assert self.graph.again is not None
        return self.graph.again()


class StealGnn(Generative, frozen=True):
    """StealGNN-style extraction (Zhuang et al., USENIX Security 2024).

    Surrogate steps, each on a newly generated and answered graph, alternate with generator steps. The three
    types differ in what the generator maximises. `structure` is `cosine` (-A) or `full` (-F).

    The authors released no code, and this follows descriptions of the paper, not its text. Known choices:
    - The generator is the one built for TRIDENT, so the two differ in method alone.
    - The `full` matrix gives edge probabilities, learned by a score-function gradient.
    - TRIDENT's budget ratio is available; `alpha=1` asks about whole graphs, as StealGNN does.
    - On link and graph models the surrogates also review earlier answers (`Student`).
    """

    models: ClassVar[int] = 1

    structure: Literal["cosine", "full"] = "cosine"
    generator_steps: NonNegativeInt = 2
    surrogate_steps: PositiveInt = 5

    def run(self, oracle: Oracle, budget: int, pool: Pool | None) -> Iterator[Step]:
        card = oracle.card
        generator, student = self.generator(card, self.structure), Student(self, card, budget, self.models)
        explore = Descent(generator.parameters(), self.generator_lr)
        sizes = self.sizes(card, budget)

        def ask_again(graph: Generated) -> Tensor | None:
            query = graph.query()
            return target_of(oracle.ask(query)) if next(sizes, None) == query.rows else None

        while round_sizes := list(islice(sizes, self.surrogate_steps)):
            for rows in round_sizes:
                with torch.no_grad():
                    graph = generator(rows)
                student.learn(graph, target := target_of(oracle.ask(graph.query())))
                yield Step(student.models[0])
            for _ in range(self.generator_steps):
                if (
                    gain := self.gain(Round(generator, student.models, graph, target, ask_again))
                ) is not None:
                    explore.step(-gain)

    def gain(self, last: Round) -> Tensor | None:
        """What the generator maximises, or None if there are no queries left to measure it."""
        raise NotImplementedError


class TypeI(StealGnn, frozen=True):
    """Type I: the generator maximises the surrogate's loss, by a zeroth-order estimate through the victim.

    Each generator step pays for the last graph again, moved along one random direction.
    """

    summary = "trains a generator of queries by finite differences through the victim"

    step: PositiveFloat = 0.1  # of the difference, as a share of the features' spread

    def gain(self, last: Round) -> Tensor | None:
        direction, [surrogate] = torch.randn_like(last.graph.x), last.surrogates
        moved = replace(last.graph, x=last.graph.x + self.step * last.graph.x.std() * direction)
        if (target := last.ask(moved)) is None:
            return None
        with torch.no_grad():
            before = row_losses(last.graph.logits(surrogate), last.target)
            rise = row_losses(moved.logits(surrogate), target) - before
        graph = last.graph_again()
        slope = graph.per_node(rise)[:, None] / self.step * direction
        return (slope * graph.x).sum() / len(target) + graph.structure_gain(before)


class TypeII(StealGnn, frozen=True):
    """Type II: the same loss, with the last answer held fixed and the gradient through the surrogate only."""

    summary = "trains a generator of queries by gradients through the surrogate"

    def gain(self, last: Round) -> Tensor | None:
        graph = last.graph_again()
        losses = row_losses(graph.logits(last.surrogates[0]), last.target)
        return losses.mean() + graph.structure_gain(losses)


class TypeIII(StealGnn, frozen=True):
    """Type III: two surrogates learn the answers, and the generator maximises their disagreement."""

    summary = "trains a generator of queries on which two surrogates disagree"
    models = 2

    def gain(self, last: Round) -> Tensor | None:
        graph = last.generate(len(last.target))
        first, second = (graph.logits(model).softmax(1) for model in last.surrogates)
        gaps = (first - second).abs().sum(1)
        return gaps.mean() + graph.structure_gain(gaps)
