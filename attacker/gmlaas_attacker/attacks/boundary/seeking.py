"""Shaping probes by what the surrogate has learned."""

from dataclasses import replace

import torch
from torch import Tensor

from gmlaas_attacker.attacks.boundary.probes import NODES, Probes
from gmlaas_attacker.attacks.boundary.sampler import Sampler
from gmlaas_attacker.attacks.boundary.surrogate import Surrogate


@torch.no_grad()
def live_directions(surrogate: Surrogate, sampler: Sampler) -> Tensor:
    """A basis `[rank, features]` of what the surrogate responds to, in standard deviations of the sampler's
    noise. Weak directions are shortened."""
    spread = sampler.emphasis.sqrt()[:, None]
    directions = (surrogate.directions - surrogate.directions.mean(0)) * spread
    basis, strengths, _ = torch.linalg.svd(directions, full_matrices=False)
    shortened: Tensor = spread * basis * (strengths / (0.3 * strengths[0] + 1e-12)).clamp(max=1)
    return shortened.T


def focus(probes: Probes, nodes: Tensor, basis: Tensor, sampler: Sampler) -> Probes:
    """Trade most of the noise on the nodes in the mask `nodes` for signal along the live directions.

    The surrogate's errors about single features then hardly matter, so the answer is about its head alone.
    """
    x, scale = probes.x.clone(), probes.scale.expand(-1, NODES, 1)[nodes]
    mean = x[nodes].mean(-1, keepdim=True)
    signal = 1.5 * scale * torch.randn(len(scale), len(basis)) @ basis
    x[nodes] = (mean.lerp(x[nodes], 0.25) + signal).clamp(*sampler.bounds)
    return replace(probes, x=x)


def seek(probes: Probes, ties: Tensor, basis: Tensor, surrogate: Surrogate, sampler: Sampler) -> Probes:
    """Move each probe until its `ties[i]` likeliest classes are equally likely; a count of 1 leaves it be.

    At a tie the surrogate's own knowledge cancels, and the victim's label is decided by what the surrogate
    has wrong. Moves follow the live directions, so the search runs on the latent features alone unless
    it has to respect the card's range.
    """
    projection = surrogate.projection().detach()
    start, response = probes.x @ projection, basis @ projection
    clipped = sampler.bounds == surrogate.card.feature_range
    tied = torch.arange(surrogate.card.classes) < ties.view(-1, 1, 1)
    move = torch.zeros(len(ties), NODES, len(basis), requires_grad=True)
    optimiser = torch.optim.Adam([move], betas=(0.7, 0.9), fused=True)

    def moved() -> Tensor:
        return (probes.x + (move * probes.scale) @ basis).clamp(*sampler.bounds)

    for step in range(30):
        optimiser.param_groups[0]["lr"] = 0.5 * (0.015 / 0.5) ** (step / 30)
        latent = moved() @ projection if clipped else start + (move * probes.scale) @ response
        logits = surrogate.logits(probes, latent=latent).sort(descending=True).values
        ((logits - logits[..., :1]) * tied).square().sum().backward(inputs=[move])
        optimiser.step()
        optimiser.zero_grad()
    return replace(probes, x=moved().detach())
