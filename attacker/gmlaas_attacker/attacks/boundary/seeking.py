"""Shaping probes by what the surrogate has learned."""

from dataclasses import replace

import torch
from torch import Tensor

from gmlaas_attacker.attacks.boundary.sampler import Sampler
from gmlaas_attacker.queries.probes import NODES, Probes
from gmlaas_attacker.surrogates.low_rank.model import LowRankSurrogate

SIGNAL, NOISE = 2.0, 0.1  # in a focused probe, relative to a plain one
STEPS = 30
FIRST_STRIDE, LAST_STRIDE = 0.8, 0.015  # in standard deviations of the noise


class Seeker:
    """Moves probes along the live directions: those that the surrogate, as it stands, responds to."""

    def __init__(self, surrogate: LowRankSurrogate, sampler: Sampler) -> None:
        self.surrogate, self.sampler = surrogate, sampler
        emphasis = sampler.emphasis[:, None]
        basis, strengths, _ = torch.linalg.svd(surrogate.centred().detach() * emphasis, full_matrices=False)
        # `[directions, features]`, each as long as the noise is along it, except that weak ones are shorter.
        self.live: Tensor = (emphasis * basis * (strengths / (0.3 * strengths[0] + 1e-12)).clamp(max=1)).T

    def focus(self, probes: Probes) -> Probes:
        """Trade most of the noise for signal along the live directions.

        The surrogate's errors about single features then hardly matter, so the answer is about its head.
        """
        quiet = probes.x.mean(-1, keepdim=True).lerp(probes.x, NOISE)
        return replace(probes, x=self._excited(quiet, probes.scale, SIGNAL * self.live))

    def anchor(self, probes: Probes, anchors: Tensor) -> Probes:
        """Put every other node in the span of the live directions and of a few fixed `anchors`.

        A link score is a product of two unknowns. With one end in a small space, it is linear in the other.
        """
        x, directions = probes.x.clone(), torch.cat([SIGNAL * self.live, anchors])
        x[:, 1::2] = self._excited(x[:, 1::2].mean(-1, keepdim=True), probes.scale, directions)
        return replace(probes, x=x)

    def seek(self, probes: Probes, ties: Tensor) -> Probes:
        """Move probe `i` until its `ties[i]` likeliest classes are equally likely; 1 leaves it where it is.

        At a tie the surrogate's knowledge cancels, and the victim's label is decided by what the surrogate
        has wrong. The search runs on the latent features alone, unless it has to respect the card's range.
        """
        projection = self.surrogate.projection().detach()
        start, response = probes.x @ projection, self.live @ projection
        tied = torch.arange(self.surrogate.card.classes) < ties.view(-1, 1, 1)
        move = torch.zeros(len(probes), NODES, len(self.live), requires_grad=True)
        optimiser = torch.optim.Adam([move], betas=(0.7, 0.9), fused=True)

        def moved() -> Tensor:
            return (probes.x + (move * probes.scale) @ self.live).clamp(*self.sampler.bounds)

        for step in range(STEPS):
            optimiser.param_groups[0]["lr"] = FIRST_STRIDE * (LAST_STRIDE / FIRST_STRIDE) ** (step / STEPS)
            latent = moved() @ projection if self.sampler.in_range else start + move * probes.scale @ response
            logits = self.surrogate.logits(probes, latent=latent).sort(descending=True).values
            ((logits - logits[..., :1]) * tied).square().sum().backward(inputs=[move])
            optimiser.step()
            optimiser.zero_grad()
        return replace(probes, x=moved().detach())

    def _excited(self, x: Tensor, scale: Tensor, directions: Tensor) -> Tensor:
        signal = scale * torch.randn(*x.shape[:2], len(directions)) @ directions
        return (x + signal).clamp(*self.sampler.bounds)
