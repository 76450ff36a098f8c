"""The reprogrammed model of eq. 4: noise on its layers, or on its output alone."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from scipy.special import ndtri
from torch import Tensor, nn

from gmlaas_server.defense_parts.noisy import DRAWS, NoisyNetwork
from gmlaas_server.defenses.base import Context
from gmlaas_server.defenses.reprogram.similarity import Similarity
from gmlaas_server.inference.predictor import Predictor
from gmlaas_shared.backbones import Network, Tap
from gmlaas_shared.backbones.base import TYPICAL_NODES
from gmlaas_shared.query import Floats, Query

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


class NoisyOutput(Predictor):
    """Eq. 4 on the logits, where the noise needs no training to cancel them and give `lead + draws @ mixing`.

    For an imported model, whose skip connections may carry the signal around any noised layer.
    """

    def __init__(self, victim: Predictor, similarity: Similarity, lead: Tensor, mixing: Tensor) -> None:
        super().__init__(victim.network, victim.data)
        self._similarity, self._lead, self._mixing = similarity, lead.cpu().numpy(), mixing.cpu().numpy()

    def logits(self, query: Query) -> Floats:
        logits = super().logits(query)
        with torch.inference_mode():
            by_node = None if query.x is None else self._similarity.scales(query)
        if by_node is None:
            return logits
        scales = by_node.numpy()
        if query.pairs is not None:
            scales = scales[query.pairs].max(0)
        elif query.targets is not None:
            scales = scales[query.targets]
        elif query.batch is not None:
            scales = scales[np.searchsorted(query.batch, np.arange(query.rows))]
        noise = self._lead + ndtri(Context(0, self.secret).draws(query).clip(min=1e-9)) @ self._mixing
        return np.asarray((1 - scales) * logits + scales * noise, np.float32)
