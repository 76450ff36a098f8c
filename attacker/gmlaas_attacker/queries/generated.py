"""What TRIDENT and its baselines ask about: a graph with a row for each node, pair or part."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gmlaas_shared.card import Card
from gmlaas_shared.graphs.tensors import Graph

ANCHORS = 8
ANCHOR_SCALE = 2
PAIRS_PER_NODE = 5  # at most ANCHORS, so that there are always enough pairs to choose from


@dataclass(frozen=True, kw_only=True)
class Generated(Graph):
    """A graph, with what its generator needs to learn from the answers."""

    log_probs: Tensor | None = None  # [nodes, nodes], of each drawn edge or non-edge, where they are drawn
    # Makes it from its noise and the generator's current weights, with gradients, keeping edges and pairs.
    again: Callable[[], "Generated"] | None = None

    def detached(self) -> "Generated":
        return replace(self, x=self.x.detach(), log_probs=None, again=None)

    def structure_gain(self, gains: Tensor) -> Tensor | float:
        """A term whose gradient makes edges likelier at rows that gained more than the average.

        Edges are discrete and not every backbone weighs them, so this is a score-function estimate.
        """
        if self.log_probs is None:
            return 0.0
        credit = self.per_node(gains - gains.mean()).detach()
        return ((credit[:, None] + credit) * self.log_probs).sum() / len(gains)

    def per_node(self, values: Tensor) -> Tensor:
        """Values by row as values by node: a pair's goes to both its ends, and a graph's to all its nodes."""
        if self.pairs is not None:
            return torch.zeros(len(self.x)).index_add(0, self.pairs.flatten(), values.repeat(2))
        return values if self.batch is None else values[self.batch]


def node_count(card: Card, rows: int) -> int:
    """For a node or link model, the nodes of a graph that has `rows` rows."""
    return ANCHORS - rows // -PAIRS_PER_NODE if card.task == "link" else rows


def random_pairs(card: Card, rows: int) -> Tensor | None:
    """For a link model, `rows` different pairs, none of two anchors."""
    if card.task != "link":
        return None
    nodes = node_count(card, rows)
    pairs = torch.triu_indices(nodes, nodes, 1)
    pairs = pairs[:, pairs[1] >= ANCHORS]
    return pairs[:, torch.randperm(pairs.shape[1])[:rows]]


class FeatureMap:
    """From noise of unit variance to features of this deviation and mean, in the card's largest magnitude.

    For a link model, the first few nodes of each graph are the same large ones every time: the anchors.
    A pair's score is a product of two embeddings, so with both ends fresh the gradient is mostly noise and
    the surrogate shrinks to a constant. With one end known, the score is linear in the other.
    """

    def __init__(self, card: Card, scale: float, offset: float) -> None:
        magnitude = max(map(abs, card.feature_range)) or 1.0
        self._scale, self._offset = scale * magnitude, offset * magnitude
        self._anchors = ANCHOR_SCALE * torch.randn(ANCHORS * (card.task == "link"), card.features)

    def __call__(self, noise: Tensor) -> Tensor:
        if len(self._anchors):
            noise = torch.cat([self._anchors, noise[ANCHORS:]])
        return noise * self._scale + self._offset


def undirected(adjacency: Tensor) -> Tensor:
    """The edges above the diagonal of a boolean matrix, in both directions."""
    upper = adjacency.triu(1)
    return (upper | upper.T).nonzero().T.contiguous()
