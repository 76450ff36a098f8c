"""The data-free attack of the reprogramming paper."""

from collections.abc import Iterator

import torch.nn.functional as F
from torch import Tensor

from gmlaas_attacker.attacks.base import Pool, Step
from gmlaas_attacker.attacks.generator import Generative
from gmlaas_attacker.attacks.learner import Descent, target_of
from gmlaas_attacker.attacks.student import Student
from gmlaas_attacker.oracle import Oracle


class Adversarial(Generative, frozen=True):
    """Algorithm 3 of the reprogramming paper: the clone descends a loss that the generator ascends.

    The loss is the KL divergence from hard labels, which is the cross-entropy, and the squared error from
    probabilities. The paper does not describe its generator, so this one has TRIDENT's. On link and graph
    models the clone also reviews earlier answers (`Student`).
    """

    summary = "trains a generator to raise the loss that the surrogate lowers"

    def errors(self, logits: Tensor, target: Tensor) -> Tensor:
        if not target.is_floating_point():
            return super().errors(logits, target)
        return F.mse_loss(logits.softmax(1), target, reduction="none").mean(1) * target.any(1)

    def run(self, oracle: Oracle, budget: int, pool: Pool | None) -> Iterator[Step]:
        card = oracle.card
        generator, student = self.generator(card, "cosine"), Student(self, card, budget)
        explore, [clone] = Descent(generator.parameters(), self.generator_lr), student.models
        for rows in self.sizes(card, budget):
            graph = generator(rows)
            target = target_of(oracle.ask(graph.query()))
            explore.step(-self.errors(graph.logits(clone), target).mean())
            student.learn(graph.detached(), target)
            yield Step(clone)
