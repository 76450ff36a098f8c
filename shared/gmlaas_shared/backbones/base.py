"""What a backbone is, and the parts that several are built from."""

from collections.abc import Callable
from itertools import pairwise
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gmlaas_shared.backbones.adjacency import Adjacency

# Given a layer's number and its output per node, returns what the network goes on with.
Tap = Callable[[int, Tensor], Tensor]

# Sums over neighbours grow by the degree in every layer. Real data stays far below this cap on activations,
# and with it the densest query of the largest features still has finite logits.
CAP = 1e6

# Sums over a graph are divided by this, which starts them at the scale of a mean on small graphs.
TYPICAL_NODES = 32


class Encoder(nn.Module):
    """Called as `encoder(x, edge_index, batch, tap, **fields)`, returns one row per node."""

    edge_inputs: ClassVar[tuple[str, ...]] = ()  # the edge fields that it can read, if the model has them
    width: int  # of those rows
    widths: list[int]  # of the layers that a tap sees
    sum_only = False  # else a graph's readout has the mean of those rows beside their sum

    def pool(self, h: Tensor, batch: Tensor) -> Tensor:
        """One row per graph."""
        sums = graph_sums(h, batch)
        if self.sum_only:
            return sums / TYPICAL_NODES
        return torch.cat([sums / batch.bincount()[:, None], sums / TYPICAL_NODES], dim=1)

    def penalty(self, h: Tensor, x: Tensor, edge_index: Tensor, batch: Tensor) -> Tensor:
        """What the architecture adds to the class loss in training, given its output `h`."""
        return h.new_zeros(())


class Chain(Encoder):
    """Layers called in turn as `layer(h, adjacency)`. The readout sees the output of each."""

    layer: Callable[[int, int], nn.Module]  # built from the widths of its input and its output

    def __init__(self, widths: list[int]) -> None:
        super().__init__()
        self.widths, self.width = widths[1:], sum(widths[1:])
        self.layers = nn.ModuleList(self.layer(*pair) for pair in pairwise(widths))

    def forward(self, x: Tensor, edge_index: Tensor, batch: Tensor, tap: Tap, **fields: Tensor) -> Tensor:
        adjacency = self.weighted(Adjacency(edge_index[0], edge_index[1], len(x), fields.get("edge_weight")))
        return torch.cat(self.run(x, adjacency, tap), dim=1)

    def weighted(self, adjacency: Adjacency) -> Adjacency:
        return adjacency

    def run(self, h: Tensor, adjacency: Adjacency, tap: Tap) -> list[Tensor]:
        outputs = []
        for depth, layer in enumerate(self.layers):
            h = tap(depth, layer(h, adjacency))
            outputs.append(h)
        return outputs


class Norm(nn.BatchNorm1d):
    """Batch norm that is usable after its first step, and trains on a single row too."""

    num_batches_tracked: Tensor

    def forward(self, h: Tensor) -> Tensor:
        measuring = self.training and len(h) > 1  # one row has no variance: it gets the running statistics
        # The first ten batches count alike, so nothing is left of the arbitrary starting statistics.
        momentum = 1 / min(int(self.num_batches_tracked.add_(1)), 10) if measuring else 0.0
        return F.batch_norm(
            h, self.running_mean, self.running_var, self.weight, self.bias, measuring, momentum
        )


def untapped(depth: int, h: Tensor) -> Tensor:
    return h


def rectify(h: Tensor) -> Tensor:
    """ReLU, up to the cap."""
    return F.hardtanh(h, 0.0, CAP)


def graph_sums(h: Tensor, batch: Tensor) -> Tensor:
    return h.new_zeros(int(batch[-1]) + 1, *h.shape[1:]).index_add(0, batch, h)
