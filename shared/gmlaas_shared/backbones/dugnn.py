"""DUGNN, and the graph kernel that it learns to match."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gmlaas_shared.backbones.adjacency import Adjacency
from gmlaas_shared.backbones.base import CAP, Encoder, Norm, Tap

WL_ROUNDS = 3
WL_BUCKETS = 2048
PRIME = 2**31 - 1


class DUGNNLayer(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.project = nn.Linear(inputs, outputs, bias=False)
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.rest = nn.Sequential(nn.SELU(), nn.Linear(outputs, outputs), nn.SELU(), Norm(outputs))

    def forward(self, h: Tensor, adjacency: Adjacency) -> Tensor:
        h = self.project(h)  # before the sum, which is the same and narrower
        return F.hardtanh(self.rest(h + adjacency @ h + self.bias), -CAP, CAP)


class DUGNN(Encoder):
    """DUGNN (Verma and Zhang 2019, arXiv 1909.10086), as in its authors' code: densely connected layers
    `H_l = BatchNorm(MLP((A + I) [H_0, ..., H_l-1]))` with SELU, all summed over the graph. Training adds the
    squared error between the similarities of a batch's graphs and their Weisfeiler-Lehman kernel.

    Differences: it is not pretrained on other datasets, and of the paper's three kernels it matches this
    one. Similarity is the cosine of projected sums; the code's sigmoid of their dot product saturates.
    `H_0` is a layer like the others, the head uses ReLU, and no layer applies SELU twice in a row.
    """

    sum_only = True

    def __init__(self, widths: list[int]) -> None:
        super().__init__()
        self.widths, self.width = widths[1:], sum(widths[1:])
        self.layers = nn.ModuleList(
            DUGNNLayer(sum(self.widths[:depth]) or widths[0], width)
            for depth, width in enumerate(self.widths)
        )
        self.kernel_space = nn.Linear(self.width, self.width)

    def forward(self, x: Tensor, edge_index: Tensor, batch: Tensor, tap: Tap) -> Tensor:
        adjacency, outputs = Adjacency(edge_index[0], edge_index[1], len(x)), []
        for depth, layer in enumerate(self.layers):
            outputs.append(tap(depth, layer(x, adjacency)))
            x = torch.cat(outputs, dim=1)
        return x

    def penalty(self, h: Tensor, x: Tensor, edge_index: Tensor, batch: Tensor) -> Tensor:
        directions = F.normalize(self.kernel_space(self.pool(h, batch)))
        return F.mse_loss(directions @ directions.T, wl_kernel(x, edge_index, batch))


def wl_kernel(x: Tensor, edge_index: Tensor, batch: Tensor) -> Tensor:
    """The normalised subtree kernel (Shervashidze et al. 2011) of each pair of graphs, with hashed colours.

    A node's first colour is its largest feature, which for one-hot rows is its label.
    """
    source, target = edge_index
    rounds = [_scramble(x.argmax(1))]
    for _ in range(WL_ROUNDS):
        rounds.append(_scramble(_scramble(rounds[-1]).index_add_(0, target, rounds[-1][source])))
    cells = batch * WL_BUCKETS + torch.stack(rounds) % WL_BUCKETS
    counts = cells.flatten().bincount(minlength=(int(batch[-1]) + 1) * WL_BUCKETS)
    directions = F.normalize(counts.view(-1, WL_BUCKETS).to(x.dtype))
    return directions @ directions.T


def _scramble(colours: Tensor) -> Tensor:
    """A hash that is not linear, so that sums of hashes tell multisets apart."""
    mixed = (colours % PRIME * 1_103_515_245 + 12_345) % PRIME
    return mixed * mixed % PRIME
