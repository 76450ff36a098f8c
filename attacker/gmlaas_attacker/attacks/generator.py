"""Synthetic graphs, and the trainable generator behind TRIDENT and StealGNN."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat
from torch import Tensor, nn

from gmlaas_attacker.attacks.learner import Synthesizer
from gmlaas_shared.backbones import Network
from gmlaas_shared.card import Card
from gmlaas_shared.query import Query

Structure = Literal["cosine", "full", "vae"]
CODE = 128  # a narrower code lets the generator collapse onto a few classes
WIDTH = 256
VAE_DEGREE = 0.05  # at the start; neighbours blur what a pair says about its own ends
ANCHOR_SCALE = 4
TANH_DEVIATION = 0.628  # of tanh on a standard normal
EDGE_GAIN = 1000  # edge logits must move by whole units at a rate that is tiny for the network's sake


@dataclass(frozen=True)
class Graph:
    x: Tensor
    edge_index: Tensor
    pairs: Tensor | None
    log_probs: Tensor | None = None  # [nodes, nodes], of each drawn edge or non-edge, where they are drawn

    def query(self) -> Query:
        pairs = None if self.pairs is None else self.pairs.numpy()
        return Query(x=self.x.detach().numpy(), edge_index=self.edge_index.numpy(), pairs=pairs)

    def logits(self, model: Network) -> Tensor:
        logits: Tensor = model(self.x, self.edge_index, pairs=self.pairs)
        return logits

    def detached(self) -> "Graph":
        return Graph(self.x.detach(), self.edge_index, self.pairs)

    def structure_gain(self, gains: Tensor) -> Tensor | float:
        """A term whose gradient makes edges likelier at rows that gained more than the average.

        Edges are discrete and not every backbone weighs them, so this is a score-function estimate.
        """
        if self.log_probs is None:
            return 0.0
        credit = self.per_node(gains - gains.mean()).detach()
        return ((credit[:, None] + credit) * self.log_probs).sum() / len(gains)

    def per_node(self, values: Tensor) -> Tensor:
        """Values by row as values by node: a pair's goes to both its ends."""
        if self.pairs is None:
            return values
        return torch.zeros(len(self.x)).index_add(0, self.pairs.flatten(), values.repeat(2))


def node_count(card: Card, rows: int) -> int:
    return max(rows, 2) if card.task == "link" else rows


def random_pairs(card: Card, rows: int) -> Tensor | None:
    """For a link model, `rows` pairs of different nodes."""
    if card.task != "link":
        return None
    nodes = node_count(card, rows)
    first = torch.randint(nodes, (rows,))
    return torch.stack([first, (first + torch.randint(1, nodes, (rows,))) % nodes])


class Anchors(nn.Module):
    """For a link model, half of each graph's nodes are the same large ones every time.

    A pair's score is a product of two embeddings, so with both ends fresh the gradient is mostly noise and
    the surrogate shrinks to a constant. With one end known, the score is linear in the other.
    """

    def __init__(self, card: Card, size: int) -> None:
        super().__init__()
        self.rows = nn.Parameter(torch.randn(max(size, 2) // 2 * (card.task == "link"), card.features))

    def forward(self, raw: Tensor) -> Tensor:
        count = min(len(self.rows), len(raw) // 2)
        return torch.cat([ANCHOR_SCALE * self.rows[:count], raw[count:]]) if count else raw


def undirected(adjacency: Tensor) -> Tensor:
    """The edges above the diagonal of a boolean matrix, in both directions."""
    upper = adjacency.triu(1)
    return (upper | upper.T).nonzero().T.contiguous()


class Generative(Synthesizer, frozen=True):
    """The settings of an attack that trains a generator."""

    generator_lr: NonNegativeFloat = 1e-5
    tau: float = Field(default=0.5, ge=-1, le=1)
    # Noise per feature, relative to the network's output. Without it, features stay near a surface of
    # CODE dimensions, and the victim's weights across that surface are never probed.
    skip: NonNegativeFloat = 1.0


class Generator(nn.Module):
    """Noise to a graph. Each node's features come from its own noise, through batch norm and tanh.

    Structures: `cosine` joins nodes whose features' cosine exceeds `tau`; `full` draws edges from a learned
    symmetric matrix; `vae` draws them as a graph autoencoder's decoder does, from the inner products of
    node codes with a learned mean and deviation, which also give the features.
    """

    def __init__(self, settings: Generative, card: Card, structure: Structure) -> None:
        super().__init__()
        self.settings, self.card, self.structure = settings, card, structure
        self.size = max(settings.graph_size(card), 2)  # batch norm needs two rows
        self.body = nn.Sequential(
            nn.Linear(CODE, WIDTH),
            nn.ReLU(),
            nn.Linear(WIDTH, card.features, bias=False),
            nn.BatchNorm1d(card.features),
        )
        self.anchors = Anchors(card, self.size)
        if structure == "full":
            self.edge_bias = nn.Parameter(torch.zeros(self.size, self.size))
        if structure == "vae":
            self.mean, self.log_deviation = nn.Parameter(torch.zeros(CODE)), nn.Parameter(torch.zeros(CODE))

    def noise(self) -> Tensor:
        return torch.randn(self.size, CODE + self.card.features)

    def forward(self, noise: Tensor, rows: int) -> Graph:
        raw, logits = self._decode(noise, node_count(self.card, rows))
        if logits is None:
            unit = F.normalize(raw.detach())
            adjacency = unit @ unit.T > self.settings.tau
        else:
            adjacency = logits.detach().sigmoid().bernoulli().bool()
        return self._graph(raw, logits, undirected(adjacency), random_pairs(self.card, rows))

    def again(self, noise: Tensor, graph: Graph) -> Graph:
        """`graph` from the current weights, with gradients, keeping its edges and pairs."""
        return self._graph(*self._decode(noise, len(graph.x)), graph.edge_index, graph.pairs)

    def _decode(self, noise: Tensor, nodes: int) -> tuple[Tensor, Tensor | None]:
        """Features in [-1, 1], and the edges' logits where edges are drawn."""
        codes, skip = noise[:, :CODE], self.settings.skip
        if self.structure == "vae":
            codes = codes * self.log_deviation.exp() + self.mean
        raw = (self.body(codes).add(noise[:, CODE:], alpha=skip)[:nodes] / math.hypot(1, skip)).tanh()
        if self.structure == "cosine":
            return raw, None
        if self.structure == "full":
            return raw, EDGE_GAIN * self.edge_bias[:nodes, :nodes] - math.log(self.size)
        return raw, codes[:nodes] @ codes[:nodes].T / math.sqrt(CODE) + math.log(VAE_DEGREE / self.size)

    def _graph(self, raw: Tensor, logits: Tensor | None, edge_index: Tensor, pairs: Tensor | None) -> Graph:
        x = self.settings.to_features(self.anchors(raw / TANH_DEVIATION), self.card)
        if logits is None:
            return Graph(x, edge_index, pairs)
        drawn = torch.zeros_like(logits).index_put((*edge_index,), torch.tensor(1.0))
        log_probs = -F.binary_cross_entropy_with_logits(logits, drawn, reduction="none").triu(1)
        return Graph(x, edge_index, pairs, log_probs)
