"""GraphSAGE as a graph classifier."""

import torch
from torch import Tensor, nn

from gmlaas_shared.backbones.adjacency import Adjacency
from gmlaas_shared.backbones.base import Chain, Norm, rectify


class GraphSAGELayer(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.linear, self.norm = nn.Linear(2 * inputs, outputs, bias=False), Norm(outputs)

    def forward(self, h: Tensor, average: Adjacency) -> Tensor:
        return rectify(self.norm(self.linear(torch.cat([h, average @ h], dim=1))))


class GraphSAGE(Chain):
    """GraphSAGE (Hamilton et al. 2017, arXiv 1706.02216) with the mean aggregator:
    `H' = ReLU([H, D^-1 A H] W)`.

    Differences: all neighbours are used, and batch norm before the ReLU replaces scaling rows to unit length.
    The paper has no readout. This one takes every layer's mean and sum, as means cannot see a graph's size.
    """

    edge_inputs = ("edge_weight",)
    layer = GraphSAGELayer

    def weighted(self, adjacency: Adjacency) -> Adjacency:
        return adjacency.averaging()
