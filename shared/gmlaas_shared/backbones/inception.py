"""A G_Inception-style network."""

import torch
from torch import Tensor, nn

from gmlaas_shared.backbones.adjacency import Adjacency
from gmlaas_shared.backbones.base import Chain, Norm, rectify
from gmlaas_shared.errors import BadSetting

BRANCHES = 4


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        if outputs % BRANCHES:
            raise BadSetting(
                f"inception needs hidden to be a multiple of its {BRANCHES} branches, not {outputs}"
            )
        self.branches = nn.ModuleList(
            nn.Linear((order + 1) * inputs, outputs // BRANCHES, bias=False) for order in range(BRANCHES)
        )
        self.norm = Norm(outputs)

    def forward(self, h: Tensor, adjacency: Adjacency) -> Tensor:
        terms = [h, adjacency @ h]
        while len(terms) < BRANCHES:
            terms.append(2 * (adjacency @ terms[-1]) - terms[-2])
        filtered = [
            branch(torch.cat(terms[: order + 1], dim=1)) for order, branch in enumerate(self.branches)
        ]
        return rectify(self.norm(torch.cat(filtered, dim=1)))


class Inception(Chain):
    """After G_Inception (Zhao et al. 2018, arXiv 1807.02653): parallel spectral filters, concatenated.

    Branch `K`, from 0 to 3, is the Chebyshev filter `sum_{k <= K} T_k(D^-1/2 A D^-1/2) H W_Kk`. Batch norm
    and ReLU follow. Only the paper's abstract was checked: the orders, sizes and readout are this project's.
    """

    layer = Block

    def weighted(self, adjacency: Adjacency) -> Adjacency:
        return adjacency.normalised()
