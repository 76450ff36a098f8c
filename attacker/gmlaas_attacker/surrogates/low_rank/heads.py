"""The built-in backbones in dense form, for batches of probes."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gmlaas_attacker.queries.probes import NODES
from gmlaas_attacker.surrogates.building import LayerWeights, network_of
from gmlaas_shared.backbones import Network
from gmlaas_shared.card import Card

ATTENTION_HEADS = 8
# Attention is learned in small units, or the noise of the optimiser would swamp it.
ATTENTION_UNIT = 0.04


class Family(NamedTuple):
    arch: str
    layers: int


class DenseLayer(nn.Module):
    """A graph convolution on `[probes, NODES, inputs]` that computes what its namesake in PyG does.

    It learns a change to the weights that it starts with, so weight decay pulls it back to those.
    """

    def __init__(self, weight: Tensor, bias: Tensor, last: bool) -> None:
        super().__init__()
        self.start = weight
        self.change = nn.Parameter(_jitter(weight))
        self.bias = nn.Parameter(bias)

    @property
    def weight(self) -> Tensor:
        return self.start + self.change

    @staticmethod
    def prepare(adjacency: Tensor) -> Tensor:
        """The form of the graph that `forward` takes."""
        raise NotImplementedError

    def exported(self) -> LayerWeights:
        return LayerWeights(self.weight.T, self.bias)


class DenseGCN(DenseLayer):
    @staticmethod
    def prepare(adjacency: Tensor) -> Tensor:
        adjacency = adjacency.maximum(torch.eye(NODES))
        norm = adjacency.sum(-1, keepdim=True).rsqrt()
        return norm * adjacency * norm.mT

    def forward(self, h: Tensor, graph: Tensor) -> Tensor:
        if len(self.start) < len(self.bias):  # aggregate on the narrower side
            return F.linear(graph @ h, self.weight.T, self.bias)
        return graph @ (h @ self.weight) + self.bias


class DenseGAT(DenseLayer):
    def __init__(self, weight: Tensor, bias: Tensor, last: bool) -> None:
        super().__init__(weight, bias, last)
        heads = 1 if last else ATTENTION_HEADS
        self.attention = nn.Parameter(0.01 * torch.randn(2, heads, len(bias) // heads))

    @staticmethod
    def prepare(adjacency: Tensor) -> Tensor:
        return adjacency.maximum(torch.eye(NODES)).log()

    def forward(self, h: Tensor, graph: Tensor) -> Tensor:
        heads, weight = self.attention.shape[1], self.weight
        scorers = (weight.view(len(weight), 1, heads, -1) * (ATTENTION_UNIT * self.attention)).sum(-1)
        source, target = (h @ scorers.flatten(1)).mT.chunk(2, 1)
        scores = F.leaky_relu(source[:, :, None] + target[..., None], 0.2) + graph[:, None]
        messages = (h @ weight).unflatten(-1, (heads, -1)).transpose(1, 2)
        mixed: Tensor = scores.softmax(-1) @ messages
        return mixed.transpose(1, 2).flatten(2) + self.bias

    def exported(self) -> LayerWeights:
        return LayerWeights(self.weight.T, self.bias, attention=ATTENTION_UNIT * self.attention)


class DenseSAGE(DenseLayer):
    """Held as the sum and the difference of PyG's two weights, so that what the many probes with only
    self-loops teach reaches both."""

    def __init__(self, weight: Tensor, bias: Tensor, last: bool) -> None:
        super().__init__(weight, bias, last)
        self.contrast = nn.Parameter(_jitter(weight))

    @staticmethod
    def prepare(adjacency: Tensor) -> Tensor:
        return adjacency / adjacency.sum(-1, keepdim=True).clamp(min=1)

    def forward(self, h: Tensor, graph: Tensor) -> Tensor:
        middle = (h + graph @ h) / 2
        return middle @ self.weight + (h - middle) @ self.contrast + self.bias

    def exported(self) -> LayerWeights:
        own, neighbours = self.weight + self.contrast, self.weight - self.contrast
        return LayerWeights(own.T / 2, self.bias, neighbours.T / 2)


def _jitter(weight: Tensor) -> Tensor:
    jitter: Tensor = 0.1 * torch.randn_like(weight) / len(weight) ** 0.5
    return jitter


LAYERS: dict[str, type[DenseLayer]] = {"gcn": DenseGCN, "gat": DenseGAT, "sage": DenseSAGE}


class Head(nn.Module):
    """A network of one family, on a few latent features instead of the raw ones.

    It starts as a linear map from the first latent features to the outputs: hidden units come in pairs,
    and relu(a) - relu(-a) = a. Decay towards this map, unlike decay towards zero, cannot lose a rare class.
    """

    def __init__(self, family: Family, card: Card, rank: int) -> None:
        super().__init__()
        self.family, self.card = family, card
        self.hidden = max(64, 16 * math.ceil(card.classes / 4))
        pairs = self.hidden // 2
        outputs = self.hidden if card.task == "link" else card.classes
        frame = nn.init.orthogonal_(torch.empty(pairs, min(rank, outputs)))
        split = torch.kron(torch.eye(pairs), torch.tensor([[1.0, -1.0]]))
        first = torch.eye(rank, frame.shape[1]) @ frame.T @ split
        last = split.T @ frame @ torch.eye(frame.shape[1], outputs)
        kinks = 0.3 * torch.randn(pairs)
        layer = LAYERS[family.arch]
        self.layers = nn.ModuleList([layer(first, kinks @ split, last=False)])
        for _ in range(family.layers - 2):
            self.layers.append(layer(split.T @ split, torch.zeros(self.hidden), last=False))
        self.layers.append(layer(last, -(kinks @ split / 2) @ last, last=True))
        self.link_bias = nn.Parameter(torch.zeros(1))

    def forward(self, h: Tensor, adjacency: Tensor) -> Tensor:
        graph = LAYERS[self.family.arch].prepare(adjacency)
        for depth, layer in enumerate(self.layers):
            h = layer(h.relu() if depth else h, graph)
        if self.card.task == "link":
            return F.pad((h * h.roll(-1, 1)).sum(-1, keepdim=True) + self.link_bias, (1, 0))
        return h

    @torch.no_grad()
    def network(self, projection: Tensor, gain: float) -> Network:
        """The same function of raw features, as a built-in network with `gain` times the logits."""
        link = self.card.task == "link"
        first, *middle, last = (layer.exported() for layer in self.layers if isinstance(layer, DenseLayer))
        layers = [first.after(projection), *middle, last.times(gain**0.5 if link else gain)]
        return network_of(self.family.arch, layers, self.link_bias * gain if link else None)
