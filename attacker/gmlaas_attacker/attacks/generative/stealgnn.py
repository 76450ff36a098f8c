"""StealGNN's three attacks."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import ClassVar, Literal

import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from gmlaas_attacker.attacks import Pool, Step
from gmlaas_attacker.attacks.generative.base import GeneratorAttack
from gmlaas_attacker.oracle import Oracle
from gmlaas_attacker.queries.generated import Generated
from gmlaas_attacker.queries.targets import target_of
from gmlaas_attacker.surrogates.online import Descent, OnlineTrainer


@dataclass(frozen=True)
class LastQuery:
    """What a generator step can draw on."""

    generate: Callable[[int], Generated]
    trainer: OnlineTrainer
    graph: Generated
    target: Tensor
    ask: Callable[[Generated], Tensor | None]  # pays for as many rows again, if the budget has them

    def graph_again(self) -> Generated:
        assert self.graph.again is not None
        return self.graph.again()

    def losses(self, graph: Generated, target: Tensor) -> Tensor:
        return self.trainer.row_losses(graph.logits(self.trainer.models[0]), target)


class StealGnn(GeneratorAttack, frozen=True):
    """StealGNN-style extraction (Zhuang et al., USENIX Security 2024).

    Surrogate steps, each on a newly generated and answered graph, alternate with generator steps. The three
    types differ in what the generator maximises. `structure` is `cosine` (-A) or `full` (-F).

    The authors released no code, and this follows descriptions of the paper, not its text. Known choices:
    - The generator is the one built for TRIDENT, so the two differ in method alone.
    - The `full` matrix gives edge probabilities, learned by a score-function gradient.
    - TRIDENT's budget ratio is available; `alpha=1` asks about whole graphs, as StealGNN does.
    - On link and graph models the surrogates also review earlier answers (`OnlineTrainer`).
    """

    models: ClassVar[int] = 1

    structure: Literal["cosine", "full"] = Field(default="cosine", description="How edges are generated.")
    generator_steps: NonNegativeInt = Field(default=2, description="In each turn of the generator.")
    surrogate_steps: PositiveInt = Field(default=5, description="In each turn of the surrogate.")

    def run(self, oracle: Oracle, budget: int, pool: Pool | None) -> Iterator[Step]:
        card = oracle.card
        generator = self.generator(card, self.structure)
        trainer = OnlineTrainer(self, card, budget, self.models)
        explore = Descent(generator.parameters(), self.generator_lr)
        sizes = self.sizes(card, budget)

        def ask_again(graph: Generated) -> Tensor | None:
            query = graph.query()
            return target_of(oracle.ask(query)) if next(sizes, None) == query.rows else None

        while round_sizes := list(islice(sizes, self.surrogate_steps)):
            for rows in round_sizes:
                with torch.no_grad():
                    graph = generator(rows)
                target = target_of(oracle.ask(graph.query()))
                trainer.learn(graph, target)
                yield Step(trainer.models[0])
            for _ in range(self.generator_steps):
                gain = self.gain(LastQuery(generator, trainer, graph, target, ask_again))
                if gain is not None:
                    explore.step(-gain)

    def gain(self, last: LastQuery) -> Tensor | None:
        """What the generator maximises, or None if there are no queries left to measure it."""
        raise NotImplementedError


class TypeI(StealGnn, frozen=True):
    """Type I: the generator maximises the surrogate's loss, by a zeroth-order estimate through the victim.

    Each generator step pays for the last graph again, moved along one random direction.
    """

    summary = "trains a generator of queries by finite differences through the victim"

    step: PositiveFloat = Field(default=0.1, description="Of the difference, in the features' deviation.")

    def gain(self, last: LastQuery) -> Tensor | None:
        direction = torch.randn_like(last.graph.x)
        moved = replace(last.graph, x=last.graph.x + self.step * last.graph.x.std() * direction)
        if (target := last.ask(moved)) is None:
            return None
        with torch.no_grad():
            before = last.losses(last.graph, last.target)
            rise = last.losses(moved, target) - before
        graph = last.graph_again()
        slope = graph.per_node(rise)[:, None] / self.step * direction
        return (slope * graph.x).sum() / len(target) + graph.structure_gain(before)


class TypeII(StealGnn, frozen=True):
    """Type II: the same loss, with the last answer held fixed and the gradient through the surrogate only."""

    summary = "trains a generator of queries by gradients through the surrogate"

    def gain(self, last: LastQuery) -> Tensor | None:
        graph = last.graph_again()
        losses = last.losses(graph, last.target)
        return losses.mean() + graph.structure_gain(losses)


class TypeIII(StealGnn, frozen=True):
    """Type III: two surrogates learn the answers, and the generator maximises their disagreement."""

    summary = "trains a generator of queries on which two surrogates disagree"
    models = 2

    def gain(self, last: LastQuery) -> Tensor | None:
        graph = last.generate(len(last.target))
        first, second = (graph.logits(model).softmax(1) for model in last.trainer.models)
        gaps = (first - second).abs().sum(1)
        return gaps.mean() + graph.structure_gain(gaps)
