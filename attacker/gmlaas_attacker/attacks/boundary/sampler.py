"""Random features at the scale and offset where the victim's answers vary."""

import torch
from torch import Tensor

from gmlaas_attacker.queries.probes import NODES, Probes, loops
from gmlaas_attacker.surrogates.low_rank.model import LowRankSurrogate
from gmlaas_shared.card import Card

SPREAD = 1.7  # probes are up to this factor louder or quieter than the scale
NUDGE = 1.1  # the factor by which scale and offset move in a round
DRIFT = 8.0  # the furthest that the scale moves from its calibrated value, as a factor
OFFSETS = (4.0, 24.0)
UNBIASED = 0.92  # the share of labels that the victim's biases should leave unchanged
VARIED = 0.8  # the share of the labels' entropy that the largest offset should keep
FEWEST_SPIKES = 16


class Sampler:
    def __init__(self, card: Card, in_range: bool) -> None:
        (low, high), cap = card.feature_range, card.limits.max_magnitude
        self.features, self.in_range = card.features, in_range
        self.bounds = (max(low, -cap), min(high, cap)) if in_range else (-cap, cap)
        self.origin = min(max(0.0, low), high)
        self.width = min(high - low, cap) or 1.0
        # A typical probe's standard deviation per feature.
        self.scale = self.width / 4
        # The largest offset: the length of the shift on all features together, in units of the scale.
        self.offset = 12.0
        # Each feature's standard deviation, relative to the scale.
        self.emphasis = torch.ones(card.features)
        self._order, self._signs = torch.empty(0), torch.empty(0)

    def draw(self, adjacency: Tensor, noise: Tensor | None = None, loudest: float = 1.0) -> Probes:
        """Features for these graphs, from `noise` `[probes, NODES, features]` of unit variance.

        Each probe is made up to `loudest` times louder, as far as the card's range makes that plausible.
        """
        count = len(adjacency)
        noise = torch.randn(count, NODES, self.features) if noise is None else noise
        scales = self.scale * SPREAD ** (2 * torch.rand(count, 1, 1) - 1)
        scales *= max(1, min(loudest, self.width / 2 / self.scale)) ** torch.rand(count, 1, 1)
        offsets = self.offset / self.features**0.5 * torch.rand(count, NODES, 1)
        if self.origin - self.bounds[0] < self.scale:
            # Clipping would turn half the noise into a large offset. Sparse spikes can have a small one.
            odds = offsets.square().clamp(min=min(1, FEWEST_SPIKES / self.features))
            spikes = torch.rand_like(noise) < odds / (1 + odds)
            shape = spikes * ((1 + odds) / odds.sqrt()) * self.emphasis
        else:
            shape = noise * self.emphasis + offsets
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
    def adapt(self, surrogate: LowRankSurrogate) -> None:
        """Nudge scale and offset by what the surrogate says of them, which costs no queries.

        The scale settles where biases change a few labels: lower, they hide the weights, and higher, they
        cannot be learned. The offset settles at the largest that leaves the labels varied. Real features
        are mostly non-negative, so their mean is such an offset, and it decides which units are on.
        """
        variance = surrogate.importance().sqrt()
        self.emphasis = (variance / variance.mean()).sqrt()
        projection = surrogate.projection()
        spread = torch.linalg.qr(projection * self.emphasis[:, None], mode="r").R
        noise, flat = torch.randn(128, NODES, len(spread)) @ spread, projection.sum(0)

        def labels(scale: float, offset: float) -> Tensor:
            latent = self.origin * flat + scale * (noise + offset / self.features**0.5 * flat)
            logits: Tensor = surrogate.head(latent, loops(len(latent)))
            return logits.argmax(-1)

        unbiased = labels(self.scale, self.offset / 2) == labels(100 * self.scale, self.offset / 2)
        varied = entropy(labels(self.scale, self.offset)) > VARIED * entropy(labels(self.scale, 0))
        scales = (surrogate.unit / DRIFT, min(surrogate.unit * DRIFT, self.width / 2))
        self.scale = _nudged(self.scale, float(unbiased.float().mean()) < UNBIASED, *scales)
        self.offset = _nudged(self.offset, varied, *OFFSETS)


def entropy(labels: Tensor) -> float:
    return float(torch.special.entr(labels.flatten().bincount() / labels.numel()).sum())


def _nudged(value: float, up: bool, low: float, high: float) -> float:
    return min(max(value * NUDGE if up else value / NUDGE, low), high)
