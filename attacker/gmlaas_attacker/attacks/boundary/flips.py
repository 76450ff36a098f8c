"""How often the server swaps a label for another, which may change during a run."""

import torch
from torch import Tensor

from gmlaas_attacker.attacks.boundary.probes import Evidence

RATES = torch.arange(11, dtype=torch.float64) / 10
CHANGE = 1e-4  # the prior chance, per round, of a jump to any one other rate
SLIPS = 0.08  # how often the surrogate is wrong on the rows that it is surest of


class Flips:
    """A hidden Markov model over rounds. Only predictions made before training count as evidence:
    with more weights than answers, the surrogate can fit any label once it has seen it."""

    def __init__(self, classes: int, probes: int) -> None:
        self.agreement = (1 - RATES) * (1 - SLIPS) + RATES * SLIPS / (classes - 1)
        self.likelihoods, self.sizes = [torch.ones_like(RATES)], [probes]
        self.rates = torch.zeros(probes)  # the likeliest for each probe so far
        self.rate = 0.0  # the latest

    def observe(self, probes: int, logits: Tensor, answered: Evidence) -> None:
        """Record a round of `probes` probes by the surer half of the predictions `logits`."""
        best = logits[answered.asked].topk(2)
        order = (best.values[:, 0] - best.values[:, 1]).argsort(descending=True)
        right = (best.indices[:, 0] == answered.labels[answered.asked])[order[: len(order) // 2]]
        fit = right.sum() * self.agreement.log() + (~right).sum() * (1 - self.agreement).log()
        self.likelihoods.append(fit.softmax(0))
        self.sizes.append(probes)
        rates = self._smooth()
        self.rates, self.rate = rates.float().repeat_interleave(torch.tensor(self.sizes)), float(rates[-1])

    def _smooth(self) -> Tensor:
        change = CHANGE + (1 - CHANGE * len(RATES)) * torch.eye(len(RATES), dtype=RATES.dtype)
        belief, forward = change[0], []
        for likelihood in self.likelihoods:
            forward.append(belief * likelihood / (belief @ likelihood))
            belief = change @ forward[-1]
        later, rates = torch.ones_like(RATES), []
        for earlier, likelihood in zip(reversed(forward), reversed(self.likelihoods), strict=True):
            rates.append(RATES[(earlier * later).argmax()])
            later = change @ (likelihood * later / (likelihood @ later))
        return torch.stack(rates[::-1])
