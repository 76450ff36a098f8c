"""Random features at the scale and offset where the victim's answers vary."""

import torch
from torch import Tensor

from gmlaas_attacker.attacks.boundary.probes import NODES, Probes, loops
from gmlaas_attacker.attacks.boundary.surrogate import Surrogate
from gmlaas_shared.card import Card

NUDGE = 1.1  # the factor by which scale and offset move in a round
OFFSETS = (4.0, 40.0)
DRIFT = 8.0  # how far the scale may move from its calibrated value, as a factor


class Sampler:
    def __init__(self, card: Card, in_range: bool) -> None:
        low, high = card.feature_range
        self.features = card.features
        self.origin = min(max(0.0, low), high)
        self.width = min(high - low, card.limits.max_magnitude / 16) or 1.0
        self.bounds = (low, high) if in_range else (-card.limits.max_magnitude, card.limits.max_magnitude)
        # A typical probe's standard deviation per feature.
        self.scale = self.width / 4
        # The largest offset: the length of the shift on all features together, in units of the scale.
        self.offset = 12.0
        # The variance of each feature, relative to the mean.
        self.emphasis = torch.ones(card.features)
        self._order, self._signs = torch.empty(0), torch.empty(0)

    def draw(self, adjacency: Tensor, noise: Tensor) -> Probes:
        """Features for these graphs, from `noise` `[probes, NODES, features]` of unit variance."""
        count = len(adjacency)
        scales = self.scale * 2.5 ** (2 * torch.rand(count, 1, 1) - 1)
        offsets = self.offset / self.features**0.5 * torch.rand(count, NODES, 1)
        if self.origin - self.bounds[0] < self.scale:
            # Clipping would turn half the noise into a large offset. Sparse spikes can have a small one.
            odds = offsets.square().clamp(min=16 / self.features)
            spikes = torch.rand_like(noise) < odds / (1 + odds)
            shape = spikes * ((1 + odds) / odds.sqrt()) * self.emphasis.sqrt()
        else:
            shape = noise * self.emphasis.sqrt() + offsets
        return Probes((self.origin + scales * shape).clamp_(*self.bounds), adjacency, scales)

    def orthogonal(self, count: int) -> Tensor:
        """Noise for `count` probes from successive orthogonal bases, so that no question repeats part of a
        recent one. A basis is the cosine transform with random signs, which needs no square matrix."""
        parts, wanted = [torch.empty(0, self.features)], count * NODES
        while wanted:
            if not len(self._order):
                self._order = torch.randperm(self.features).double() + 0.5
                self._signs = (2 * torch.randint(2, (self.features,)) - 1) * 2**0.5
            taken, self._order = self._order[:wanted], self._order[wanted:]
            angles = taken[:, None] * (torch.arange(self.features) + 0.5) * (torch.pi / self.features)
            parts.append(angles.cos().float() * self._signs)
            wanted -= len(taken)
        return torch.cat(parts).view(count, NODES, self.features)

    @torch.no_grad()
    def adapt(self, surrogate: Surrogate) -> None:
        """Nudge scale and offset by what the surrogate says of them, which costs no queries.

        The scale settles where biases change a few labels: lower, they hide the weights, and higher, they
        cannot be learned. The offset settles at the largest that leaves the labels varied. Real features
        are mostly non-negative, so their mean is such an offset, and it decides which units are on.
        """
        emphasis = surrogate.importance**0.5
        self.emphasis = emphasis / emphasis.mean()
        projection = surrogate.projection()
        spread = torch.linalg.qr(projection * self.emphasis.sqrt()[:, None], mode="r").R
        noise, flat = torch.randn(128, NODES, len(spread)) @ spread, projection.sum(0)

        def labels(scale: float, offset: float) -> Tensor:
            latent = self.origin * flat + scale * (noise + offset / self.features**0.5 * flat)
            return surrogate.head(latent, loops(len(latent))).argmax(-1).flatten()

        unbiased = labels(self.scale, self.offset / 2) == labels(100 * self.scale, self.offset / 2)
        varied = _entropy(labels(self.scale, self.offset)) > 0.8 * _entropy(labels(self.scale, 0))
        largest = min(surrogate.unit * DRIFT, self.width / 2)
        self.scale = _nudged(self.scale, unbiased.float().mean() < 0.9, surrogate.unit / DRIFT, largest)
        self.offset = _nudged(self.offset, varied, *OFFSETS)


def _entropy(labels: Tensor) -> Tensor:
    entropy: Tensor = torch.special.entr(labels.bincount() / len(labels)).sum()
    return entropy


def _nudged(value: float, up: Tensor, low: float, high: float) -> float:
    return min(max(value * NUDGE if up else value / NUDGE, low), high)
