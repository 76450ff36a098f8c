"""Synthetic graphs, and the trainable generator behind TRIDENT and StealGNN."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gmlaas_shared.backbones import Network
from gmlaas_shared.card import Card
from gmlaas_shared.query import Query

Structure = Literal["cosine", "full", "vae"]
NOISE = 128  # narrower noise lets the generator collapse onto a few classes
WIDTH = 256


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


def undirected(adjacency: Tensor) -> Tensor:
    """The edges above the diagonal of a boolean matrix, in both directions."""
    upper = adjacency.triu(1)
    return (upper | upper.T).nonzero().T.contiguous()


class Generator(nn.Module):
    """Noise to a graph. Each node's features come from its own noise vector, through batch norm and tanh.

    Structures: `cosine` joins nodes whose features' cosine exceeds `tau`; `full` draws edges from a learned
    symmetric matrix; `vae` draws them as a graph autoencoder's decoder does, from the inner products of
    node codes with a learned mean and deviation, which also give the features.
    """

    def __init__(
        self,
        card: Card,
        size: int,
        structure: Structure,
        tau: float,
        to_features: Callable[[Tensor, Card], Tensor],
    ) -> None:
        super().__init__()
        self.card, self.structure, self.tau, self.to_features = card, structure, tau, to_features
        self.body = nn.Sequential(
            nn.Linear(NOISE, WIDTH), nn.ReLU(), nn.Linear(WIDTH, card.features, bias=False)
        )
        self.norm = nn.BatchNorm1d(card.features)
        self.size = max(size, 2)  # batch norm needs two rows
        sparse = -math.log(self.size)  # about one edge per node
        if structure == "full":
            self.edge_logits = nn.Parameter(torch.full((self.size, self.size), sparse))
        if structure == "vae":
            self.edge_logits = nn.Parameter(torch.tensor(sparse))
            self.mean, self.log_deviation = nn.Parameter(torch.zeros(NOISE)), nn.Parameter(torch.zeros(NOISE))

    def noise(self) -> Tensor:
        return torch.randn(self.size, NOISE)

    def forward(self, noise: Tensor, rows: int) -> Graph:
        raw, logits = self._decode(noise, node_count(self.card, rows))
        if logits is None:
            unit = F.normalize(raw.detach())
            adjacency = unit @ unit.T > self.tau
        else:
            adjacency = logits.detach().sigmoid().bernoulli().bool()
        return self._graph(raw, logits, undirected(adjacency), random_pairs(self.card, rows))

    def again(self, noise: Tensor, graph: Graph) -> Graph:
        """`graph` from the current weights, with gradients, keeping its edges and pairs."""
        return self._graph(*self._decode(noise, len(graph.x)), graph.edge_index, graph.pairs)

    def _decode(self, noise: Tensor, nodes: int) -> tuple[Tensor, Tensor | None]:
        """Features in [-1, 1], and the edges' logits where edges are drawn."""
        codes = noise * self.log_deviation.exp() + self.mean if self.structure == "vae" else noise
        raw = self.norm(self.body(codes))[:nodes].tanh()
        if self.structure == "vae":
            return raw, codes[:nodes] @ codes[:nodes].T / math.sqrt(NOISE) + self.edge_logits
        return raw, self.edge_logits[:nodes, :nodes] if self.structure == "full" else None

    def _graph(self, raw: Tensor, logits: Tensor | None, edge_index: Tensor, pairs: Tensor | None) -> Graph:
        x = self.to_features(raw, self.card)
        if logits is None:
            return Graph(x, edge_index, pairs)
        drawn = torch.zeros_like(logits).index_put((*edge_index,), torch.tensor(1.0))
        log_probs = -F.binary_cross_entropy_with_logits(logits, drawn, reduction="none").triu(1)
        return Graph(x, edge_index, pairs, log_probs)
