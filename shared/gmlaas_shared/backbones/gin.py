"""GIN."""

from torch import Tensor, nn

from gmlaas_shared.backbones.adjacency import Adjacency
from gmlaas_shared.backbones.base import Chain, Norm, rectify


class GINLayer(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.first = nn.Sequential(nn.Linear(inputs, outputs, bias=False), Norm(outputs))
        self.second = nn.Sequential(nn.Linear(outputs, outputs, bias=False), Norm(outputs))

    def forward(self, h: Tensor, adjacency: Adjacency) -> Tensor:
        return rectify(self.second(self.first(h + adjacency @ h).relu()))


class GIN(Chain):
    """GIN-0 (Xu et al. 2019, arXiv 1810.00826): `H' = MLP((A + I) H)`, with batch norm and ReLU after each
    of the MLP's two layers. The readout sums every layer over the graph.

    Differences: the sums go through a two-layer head, not a linear one, and the inputs are not among them.
    """

    edge_inputs = ("edge_weight",)
    layer = GINLayer
    sum_only = True
