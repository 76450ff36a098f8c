"""GIUNet."""

import torch
from torch import Tensor, nn

from gmlaas_shared.backbones.adjacency import Adjacency
from gmlaas_shared.backbones.base import Encoder, Tap
from gmlaas_shared.backbones.gin import GINLayer

KEPT_PERCENT = 80
# Alike nodes score alike only up to rounding, which varies with the batch. Scores this close are a tie.
TIE = 1e-5
PAGERANK_STEPS = 4
DAMPING = 0.85


class NodeSelection(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.by_features, self.by_structure = nn.Linear(width, 1), nn.Linear(3, 1, bias=False)

    def forward(self, h: Tensor, adjacency: Adjacency, batch: Tensor) -> tuple[Tensor, Tensor]:
        """The mask of the nodes that stay, and every node's gated features."""
        scores = self.by_features(h) + self.by_structure(centralities(adjacency, batch).to(h.dtype))
        return top_share(scores.detach()[:, 0], batch), h * scores.sigmoid()


class GIUNet(Encoder):
    """GIUNet (Amouzad et al. 2024), a U-Net of GIN layers, as in its authors' code. Each of `layers` steps
    down scores the nodes by `s = h . p + centralities . q`, keeps the top 80% of each graph, and multiplies
    them by `sigmoid(s)`. Each step up puts them back in their places.

    Differences: the centralities are those of linear cost (see `centralities`), not closeness, betweenness
    or Laplacian eigenvectors. Ties with the last node kept stay too, so that numbering cannot matter. A
    pooled graph is the induced subgraph. Steps up add the features from the way down, as in Graph U-Nets.
    All layers are `hidden` wide, and the readout has the sum beside the mean.
    """

    def __init__(self, widths: list[int]) -> None:
        super().__init__()
        self.width = width = widths[-1]
        self.widths = [width, width]  # only the first and last layers have every node
        self.first = GINLayer(widths[0], width)
        self.selections = nn.ModuleList(NodeSelection(width) for _ in widths[1:])
        self.down = nn.ModuleList(GINLayer(width, width) for _ in widths[1:])
        self.up = nn.ModuleList(GINLayer(width, width) for _ in widths[1:])

    def forward(self, x: Tensor, edge_index: Tensor, batch: Tensor, tap: Tap) -> Tensor:
        adjacency, levels = Adjacency(edge_index[0], edge_index[1], len(x)), []
        h = tap(0, self.first(x, adjacency))
        for select, layer in zip(self.selections, self.down, strict=True):
            kept, gated = select(h, adjacency, batch)
            ids = kept.nonzero()[:, 0]
            levels.append((h, adjacency, ids))
            adjacency, batch = adjacency.among(kept), batch.index_select(0, ids)
            h = layer(gated.index_select(0, ids), adjacency)
        for layer, (skipped, adjacency, ids) in zip(self.up, reversed(levels), strict=True):
            h = layer(skipped.index_add(0, ids, h), adjacency)
        return tap(1, h)


def centralities(adjacency: Adjacency, batch: Tensor) -> Tensor:
    """Per node, `log(1 + c)` of its degree, its degree over its graph's size, and a few steps of PageRank."""
    degrees = adjacency.degrees[:, None].float()
    shares = DAMPING / adjacency.transposed.degrees.clamp(min=1)[:, None]
    rank = torch.ones_like(degrees)
    for _ in range(PAGERANK_STEPS):
        rank = 1 - DAMPING + adjacency.multiply(rank * shares)
    return torch.cat([degrees, degrees / batch.bincount()[batch, None], rank], dim=1).log1p()


def top_share(scores: Tensor, batch: Tensor) -> Tensor:
    """A mask of the highest-scored KEPT_PERCENT of each graph's nodes, rounded up, and of their ties."""
    order, sizes = scores.argsort(), batch.bincount()
    order = order[batch[order].argsort(stable=True)]
    lowest = scores[order[sizes.cumsum(0) - (sizes * KEPT_PERCENT + 99) // 100]]
    return scores >= (lowest - TIE * (1 + lowest.abs()))[batch]
