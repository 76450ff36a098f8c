"""The surrogate: a projection to a few latent features, a head on top, and how both are fitted."""

import torch
from torch import Tensor, nn

from gmlaas_attacker.attacks.boundary.heads import Family, Head
from gmlaas_attacker.attacks.boundary.probes import NODES, Evidence, Probes
from gmlaas_shared.backbones import Network
from gmlaas_shared.card import Card


class Surrogate:
    """Weight decay leaves a victim's first layer with a rank near its class count. Learning only that
    many directions takes fewer answers, and less time, than learning a layer of the victim's width."""

    def __init__(self, card: Card, unit: float, temperature: float | None) -> None:
        """`unit` is a typical probe's scale, and `temperature` the spread of the victim's logits there."""
        self.card, self.unit, self.temperature = card, unit, temperature
        self.rank = min(card.features, 2 * card.classes + 2 if card.task == "node" else 24)
        self.directions = nn.Parameter(0.3 * torch.randn(card.features, self.rank) / card.features**0.5)
        # The response to an offset on every feature: far better measured than the rest, so kept apart.
        self.flat = nn.Parameter(torch.zeros(self.rank))
        self.optimiser = torch.optim.Adam([self.directions], betas=(0.9, 0.99), fused=True)
        self.importance = torch.ones(card.features)
        self.adopt(Head(Family("gcn", 2), card, self.rank))

    def adopt(self, head: Head) -> None:
        self.head, self.head_optimiser = head, head_optimiser(head)
        self.head_optimiser.add_param_group({"params": [self.flat], "decays": 0.0})

    def projection(self) -> Tensor:
        flat = self.flat / (16 * self.card.features**0.5) - self.directions.mean(0)
        return (self.directions + flat) / self.unit

    def logits(self, probes: Probes, head: Head | None = None, latent: Tensor | None = None) -> Tensor:
        """Logits as if every probe had the typical scale, so that loud probes do not outweigh quiet ones."""
        latent = probes.x @ self.projection() if latent is None else latent
        logits: Tensor = (head or self.head)(latent, probes.adjacency)
        return logits / self._loudness(probes)

    def targets(self, evidence: Evidence) -> Tensor:
        """The answers, with probabilities brought to the scale of `logits`."""
        if self.temperature is None:
            return evidence.answers
        logits = evidence.answers.clamp(min=1e-38).log() / (self.temperature * self._loudness(evidence))
        return logits.softmax(-1) * evidence.asked[..., None]

    def fit(self, evidence: Evidence, flip_rates: Tensor) -> None:
        """A few more passes over every answer so far, ending at a learning rate of zero."""
        rows = NODES * len(evidence)
        decay = (
            300.0
            * (self.card.features / 1433) ** 1
            * (1.0 if self.temperature is None else 0.02)
            / rows
            * (rows / self.card.features) ** -0.0
        )
        steps = max(30, 4 * len(evidence) // 64)
        pull = decay * self.importance[:, None] ** -1.0
        for step, index in enumerate(batches(len(evidence), 64, steps)):
            rate = 0.008 * min(1, (step + 1) / 5) * (1 - step / steps)
            self.optimiser.param_groups[0].update(lr=rate * 10 / self.card.features**0.5)
            tune(self.head_optimiser, rate, decay * 0.2)
            batch = evidence[index]
            surprise(self.logits(batch), self.targets(batch), flip_rates[index]).mean().backward()
            self.directions.grad.addcmul_(self.directions.detach(), pull)
            for optimiser in (self.optimiser, self.head_optimiser):
                optimiser.step()
                optimiser.zero_grad()
        energy = (self.directions - self.directions.mean(0)).detach().square().sum(1)
        doubt = 0.15 + (1 - 0.15) * 2.718 ** (-0.3 * rows / self.card.features)
        self.importance = doubt + (1 - doubt) * energy / energy.mean()

    def network(self) -> Network:
        return self.head.network(self.projection(), self.temperature or 1.0)

    def _loudness(self, probes: Probes) -> Tensor:
        return (probes.scale / self.unit) ** (2 if self.card.task == "link" else 1)


def surprise(logits: Tensor, targets: Tensor, flip_rates: Tensor) -> Tensor:
    """Cross-entropy per row, where each probe's labels were swapped for another class at its flip rate."""
    rate = flip_rates.view(-1, 1, 1)
    probs = logits.softmax(-1)
    heard = (1 - rate) * probs + rate * (1 - probs) / (logits.shape[-1] - 1)
    return -(targets * (heard + 1e-12).log()).sum(-1)


def batches(count: int, size: int, steps: int) -> Tensor:
    """Indices `[steps, size]` that pass over `count` items in random orders."""
    size = min(size, count)
    order = torch.cat([torch.randperm(count) for _ in range(steps * size // count + 1)])
    return order[: steps * size].view(steps, size)


def head_optimiser(head: Head) -> torch.optim.Adam:
    groups = [
        {"params": [p for p in head.parameters() if p.dim() == 2], "decays": 1.0},
        {"params": [p for p in head.parameters() if p.dim() == 3], "decays": 1},
        {"params": [p for p in head.parameters() if p.dim() == 1], "decays": 0.0},
    ]
    return torch.optim.Adam(groups, betas=(0.9, 0.99), fused=True)


def tune(optimiser: torch.optim.Adam, rate: float, decay: float) -> None:
    for group in optimiser.param_groups:
        group.update(lr=rate, weight_decay=decay * group["decays"])


def temperature(evidence: Evidence, scale: float) -> float | None:
    """The spread of the victim's logits on probes of this scale, or None if it gives only labels."""
    answers = evidence.answers[evidence.asked]
    if ((answers == 0) | (answers == 1)).all():
        return None
    logits = evidence.answers.clamp(min=1e-38).log() * scale / evidence.scale
    return max(1.0 * float(logits[evidence.asked].std(-1).quantile(0.75)), 1e-3)
