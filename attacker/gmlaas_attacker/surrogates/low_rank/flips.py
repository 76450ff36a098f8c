"""How often the server swaps a label for another, which may change during a run."""

import torch
from torch import Tensor

from gmlaas_attacker.queries.probes import AnsweredProbes

CHANGE = 1e-4  # the prior chance, per round, of a jump to any one other rate


class Flips:
    """A hidden Markov model over rounds. Only predictions made before training count as evidence:
    with more weights than answers, the surrogate can fit any label once it has seen it."""

    def __init__(self, classes: int, probes: int) -> None:
        self.classes = classes
        # With two classes, a rate above a half cannot be told from a surrogate that is inverted.
        self._candidates = torch.arange(6 if classes == 2 else 11, dtype=torch.float64) / 10
        self._likelihoods, self._sizes = [torch.ones_like(self._candidates)], [probes]
        self.rates = torch.zeros(probes)  # the likeliest for each probe so far

    @property
    def rate(self) -> float:
        return round(float(self.rates[-1]), 1)

    @property
    def trust(self) -> Tensor:
        """What each probe's labels are worth, from 1 when none is flipped to 0 when they are uniform."""
        return (1 - self.rates / (1 - 1 / self.classes)) ** 2

    def observe(self, probes: int, logits: Tensor, answered: AnsweredProbes, unknown: float) -> None:
        """Record a round of `probes` probes by the surer half of the predictions `logits`."""
        best = logits[answered.asked].topk(2)
        order = (best.values[:, 0] - best.values[:, 1]).argsort(descending=True)
        right = (best.indices[:, 0] == answered.labels[answered.asked])[order[: len(order) // 2]]
        slips = 0.05 + 0.25 * unknown**2  # the surrogate's own errors, which must not pass for flips
        agreement = (1 - self._candidates) * (1 - slips) + self._candidates * slips / (self.classes - 1)
        fit = right.sum() * agreement.log() + (~right).sum() * (1 - agreement).log()
        self._likelihoods.append(fit.softmax(0))
        self._sizes.append(probes)
        self.rates = self._likeliest().float().repeat_interleave(torch.tensor(self._sizes))

    def _likeliest(self) -> Tensor:
        """The rate of each round, by the forward-backward algorithm, starting from no flips."""
        states = len(self._candidates)
        change = CHANGE + (1 - CHANGE * states) * torch.eye(states, dtype=torch.float64)
        belief, forward = change[0], []
        for likelihood in self._likelihoods:
            forward.append(belief * likelihood / (belief @ likelihood))
            belief = change @ forward[-1]
        later, rates = torch.ones_like(belief), []
        for earlier, likelihood in zip(reversed(forward), reversed(self._likelihoods), strict=True):
            rates.append(self._candidates[(earlier * later).argmax()])
            later = change @ (likelihood * later / (likelihood @ later))
        return torch.stack(rates[::-1])
