"""The adaptive strategy of KnockoffNets."""

import torch
import torch.nn.functional as F
from torch import Tensor

WINDOW = 25  # the pulls that the baseline and the recent mean answer look back on


class Bandit:
    """A gradient bandit with a step size of one over the pulls of the arm."""

    def __init__(self, arms: int) -> None:
        self.preferences, self._pulls = torch.zeros(arms), torch.zeros(arms)
        self._terms: list[Tensor] = []
        self._rewards: list[Tensor] = []
        self._answers: list[Tensor] = []

    def choose(self, open_arms: Tensor) -> int:
        return int(self.preferences.masked_fill(~open_arms, -torch.inf).softmax(0).multinomial(1))

    def update(self, arm: int, answers: Tensor, logits: Tensor) -> None:
        """Learn from the victim's `answers` to one pull, and the surrogate's `logits` for the same rows."""
        self._rewards.append(self._reward(answers, logits))
        self._pulls[arm] += 1
        advantage = self._rewards[-1] - torch.stack(self._rewards[-WINDOW:]).mean()
        chosen = torch.arange(len(self._pulls)) == arm
        self.preferences += advantage / self._pulls[arm] * (chosen.float() - self.preferences.softmax(0))

    def _reward(self, answers: Tensor, logits: Tensor) -> Tensor:
        """Margin, diversity and loss, each standardised by its own history."""
        first, second = answers.topk(2).values.T
        self._answers.append(answers.mean(0))
        novelty = (answers - torch.stack(self._answers[-WINDOW:]).mean(0)).relu().sum(1)
        terms = torch.stack([(first - second).mean(), novelty.mean(), F.cross_entropy(logits, answers)])
        self._terms = [*self._terms[-4 * WINDOW :], terms]
        spread, mean = torch.std_mean(torch.stack(self._terms), 0, correction=0)
        # With hard labels the margin is always one, and its spread zero.
        return ((terms - mean) / spread.clamp(min=1e-4)).mean()
