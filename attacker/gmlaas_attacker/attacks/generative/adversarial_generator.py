"""The data-free attack of the reprogramming paper."""

from collections.abc import Iterator

import torch.nn.functional as F
from torch import Tensor

from gmlaas_attacker.attacks import Pool, Step
from gmlaas_attacker.attacks.generative.base import GeneratorAttack
from gmlaas_attacker.oracle import Oracle
from gmlaas_attacker.queries.targets import target_of
from gmlaas_attacker.surrogates.online import Descent, OnlineTrainer


class AdversarialGenerator(GeneratorAttack, frozen=True):
    """Algorithm 3 of the reprogramming paper: the surrogate descends a loss that the generator ascends.

    The loss is the KL divergence from hard labels, which is the cross-entropy, and the squared error from
    probabilities. The paper does not describe its generator, so this one has TRIDENT's. On link and graph
    models the surrogate also reviews earlier answers (`OnlineTrainer`).
    """

    summary = "trains a generator to raise the loss that the surrogate lowers"

    def run(self, oracle: Oracle, budget: int, pool: Pool | None) -> Iterator[Step]:
        card = oracle.card
        generator, trainer = self.generator(card, "cosine"), SquaredErrorTrainer(self, card, budget)
        explore, [surrogate] = Descent(generator.parameters(), self.generator_lr), trainer.models
        for rows in self.sizes(card, budget):
            graph = generator(rows)
            target = target_of(oracle.ask(graph.query()))
            explore.step(-trainer.row_losses(graph.logits(surrogate), target).mean())
            trainer.learn(graph.detached(), target)
            yield Step(surrogate)


class SquaredErrorTrainer(OnlineTrainer):
    def row_losses(self, logits: Tensor, target: Tensor) -> Tensor:
        if not target.is_floating_point():
            return super().row_losses(logits, target)
        return F.mse_loss(logits.softmax(1), target, reduction="none").mean(1) * target.any(1)
