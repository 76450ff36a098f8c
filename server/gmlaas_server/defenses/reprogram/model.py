"""The reprogrammed network of eq. 4."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gmlaas_server.defense_parts.noisy import DRAWS, NoisyNetwork
from gmlaas_server.defenses.reprogram.similarity import Similarity
from gmlaas_shared.backbones import Network, Tap
from gmlaas_shared.backbones.base import TYPICAL_NODES
from gmlaas_shared.query import Query

HIDDEN = 64


class LearnedNoise(nn.Module):
    """A sample of `q(. | G)`: a small network on the layer's output and the item's random draws."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(width + DRAWS, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, width))

    def forward(self, h: Tensor, draws: Tensor, shares: Tensor | float) -> Tensor:
        noise: Tensor = self.net(torch.cat([h, draws], dim=1))
        return noise


class CancellingNoise(LearnedNoise):
    """Starts from `-h`. Noise that is only added leaves the signal there, for an attacker to average out.

    A graph's nodes share the rest between them, or its sum would give away the victim's response to size.
    """

    def forward(self, h: Tensor, draws: Tensor, shares: Tensor | float) -> Tensor:
        return shares * super().forward(F.normalize(h), draws, shares) - h


class RandomNoise(nn.Module):
    """Table 9's ablation: Gaussian, of the size of the node's own output."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.directions = nn.Parameter(torch.randn(DRAWS, width) / DRAWS**0.5, requires_grad=False)

    def forward(self, h: Tensor, draws: Tensor, shares: Tensor | float) -> Tensor:
        return draws @ self.directions * h.detach().square().mean(1, keepdim=True).sqrt()


class Reprogrammed(NoisyNetwork):
    """`h + scale * noise(h)` on the last `noised` layers. Without a similarity, alpha is 0."""

    def __init__(
        self, network: Network, noise: Callable[[int], nn.Module], noised: int, similarity: Similarity | None
    ) -> None:
        super().__init__(network)
        self.first, self.similarity = len(network.widths) - noised, similarity
        self.noises = nn.ModuleList(noise(width) for width in network.widths[self.first :])

    def tap(self, query: Query, draw: Callable[[], Tensor]) -> Tap | None:
        scales = torch.full((1, 1), 0.5) if self.similarity is None else self.similarity.scales(query)
        batch = None if query.batch is None else torch.from_numpy(query.batch)
        return None if scales is None else self.scaled_tap(scales, draw(), batch)

    def scaled_tap(self, scales: Tensor, draws: Tensor, batch: Tensor | None) -> Tap:
        shares = 1.0 if batch is None else (TYPICAL_NODES / batch.bincount())[batch, None].to(draws.device)
        scales = scales.to(draws.device).expand(-1, len(self.network.widths))

        def add_noise(depth: int, h: Tensor) -> Tensor:
            if depth < self.first:
                return h
            return h.addcmul(scales[:, depth, None], self.noises[depth - self.first](h, draws, shares))

        return add_noise
