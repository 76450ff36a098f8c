"""Fitting the surrogate to every answer so far."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gmlaas_attacker.queries.probes import NODES, AnsweredProbes
from gmlaas_attacker.surrogates.low_rank.flips import Flips
from gmlaas_attacker.surrogates.low_rank.heads import Head
from gmlaas_attacker.surrogates.low_rank.model import LowRankSurrogate
from gmlaas_attacker.surrogates.minibatch import batches, falling_rates

PASSES = 5  # per round
MIN_STEPS = 30
BATCH = 64  # probes
HEAD_RATE = 0.015
DIRECTIONS_RATE = 0.045  # divided by the root of the feature count, as the weights are
# Weight decay against the summed loss, so that it counts for less as answers grow.
HEAD_DECAY = 18.0
DIRECTIONS_DECAY = 0.25  # per feature
BIAS_DECAY = 0.1  # relative to the head's weights


class HeadOptimiser:
    def __init__(self, heads: Sequence[Head], *undecayed: Tensor) -> None:
        self.heads, weights = heads, [weight for head in heads for weight in head.parameters()]
        groups = [
            {"params": [p for p in weights if p.dim() > 1], "share": 1.0},
            {"params": [p for p in weights if p.dim() == 1], "share": BIAS_DECAY},
            {"params": list(undecayed), "share": 0.0},
        ]
        self._adam = torch.optim.Adam(groups, betas=(0.9, 0.99), fused=True)

    def step(self, rate: float, decay: float) -> None:
        for group in self._adam.param_groups:
            group.update(lr=rate, weight_decay=decay * group["share"])
        self._adam.step()
        self._adam.zero_grad()


class LowRankTrainer:
    def __init__(self, surrogate: LowRankSurrogate) -> None:
        self.surrogate = surrogate
        self._directions = torch.optim.Adam([surrogate.directions], betas=(0.9, 0.99), fused=True)
        self._head = HeadOptimiser([surrogate.head], surrogate.flat)

    def fit(self, evidence: AnsweredProbes, flips: Flips) -> None:
        """A few more passes."""
        surrogate, features = self.surrogate, self.surrogate.card.features
        if surrogate.head not in self._head.heads:
            self._head = HeadOptimiser([surrogate.head], surrogate.flat)
        decay = self._caution(flips) / (NODES * len(evidence))
        pull = decay * DIRECTIONS_DECAY * features / surrogate.importance()[:, None]
        steps = max(MIN_STEPS, PASSES * len(evidence) // BATCH)
        for index, pace in zip(batches(len(evidence), BATCH, steps), falling_rates(steps), strict=True):
            batch = evidence[index]
            surprise(surrogate.logits(batch), surrogate.targets(batch), flips.rates[index]).mean().backward()
            assert surrogate.directions.grad is not None
            surrogate.directions.grad.addcmul_(surrogate.directions.detach(), pull)
            self._directions.param_groups[0]["lr"] = pace * DIRECTIONS_RATE / features**0.5
            self._directions.step()
            self._directions.zero_grad()
            self._head.step(pace * HEAD_RATE, decay * HEAD_DECAY)

    def _caution(self, flips: Flips) -> float:
        """A factor on weight decay: the less an answer tells, the less closely it should be fitted."""
        caution = max(float(flips.trust.mean()), 0.2) ** -2
        if self.surrogate.temperature is not None:
            return caution * max(self.surrogate.unknown, 0.01)
        return caution * (2 if self.surrogate.card.task == "link" else 1)


def surprise(logits: Tensor, targets: Tensor, flip_rates: Tensor) -> Tensor:
    """Cross-entropy per row, where each probe's labels were swapped for another class at its flip rate."""
    rate = flip_rates.view(-1, 1, 1)
    probs = logits.softmax(-1)
    heard = (1 - rate) * probs + rate * (1 - probs) / (logits.shape[-1] - 1)
    return -(targets * (heard + 1e-12).log()).sum(-1)
