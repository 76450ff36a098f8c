"""A GIC-style network."""

import torch
from torch import Tensor, nn

from gmlaas_shared.backbones.adjacency import Adjacency
from gmlaas_shared.backbones.base import Chain, Norm, Tap, graph_sums, rectify

COMPONENTS = 4
DIMENSIONS = 8  # of the space that a mixture lives in


class Mixture(nn.Module):
    """Learned diagonal Gaussians over a projection of the nodes' features."""

    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.Linear(inputs, DIMENSIONS, bias=False), Norm(DIMENSIONS))
        self.means = nn.Parameter(0.5 * torch.randn(COMPONENTS, DIMENSIONS, 1))
        self.log_deviations = nn.Parameter(torch.zeros(COMPONENTS, DIMENSIONS, 1))
        self.log_weights = nn.Parameter(torch.zeros(COMPONENTS, 1))

    def forward(self, h: Tensor) -> tuple[Tensor, Tensor]:
        """Posteriors [components, nodes] and standardised offsets [components, dimensions, nodes].

        Nodes come last because broadcasts and sums over short last axes are several times slower.
        """
        offsets = (self.project(h).T.contiguous() - self.means) * (-self.log_deviations).exp()
        joint = self.log_weights - self.log_deviations.sum(1) - (offsets * offsets).sum(1) / 2
        return joint.softmax(0), offsets


class Convolution(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.mixture, self.norm = Mixture(inputs), Norm(outputs)
        self.own = nn.Linear(inputs, outputs, bias=False)
        self.around = nn.Linear(2 * COMPONENTS * DIMENSIONS, outputs, bias=False)

    def forward(self, h: Tensor, adjacency: Adjacency) -> Tensor:
        posteriors, offsets = self.mixture(h)
        by_means = posteriors[:, None] * offsets
        by_deviations = by_means * offsets - posteriors[:, None]
        gradients = torch.cat([by_means, by_deviations]).flatten(0, 1).T
        return rectify(self.norm(self.own(h) + adjacency @ self.around(gradients)))


class Coarsening(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.mixture, self.conv = Mixture(inputs), nn.Linear(2 * inputs, outputs)

    def forward(self, h: Tensor, adjacency: Adjacency, batch: Tensor) -> Tensor:
        """For each node, the mean over its graph of what a convolution makes of the graph's clusters."""
        members = self.mixture(h)[0].T.contiguous()
        masses = graph_sums(members, batch)[:, :, None]
        sums = torch.stack([graph_sums(share[:, None] * h, batch) for share in members.T], 1)
        # Adding one shrinks the centre of a nearly empty cluster to zero.
        centres = sums / (masses + 1)
        links = graph_sums(members[:, :, None] * (adjacency @ members)[:, None], batch) / (masses + 1)
        coarse = rectify(self.conv(torch.cat([centres, links @ centres], dim=2)))
        return ((masses * coarse).sum(1) / masses.sum(1)).index_select(0, batch)


class GIC(Chain):
    """After Gaussian-induced convolution (Jiang et al. 2019, arXiv 1811.04393).

    A convolution encodes a neighbourhood by the gradients of its log-likelihood under a Gaussian mixture,
    with respect to the means and deviations: `sum_j a_ij q_jc [u_jc, u_jc^2 - 1]`, where `q` is the posterior
    and `u` the standardised offset. A linear map of these and the node's own features, batch norm and ReLU
    follow. After `layers` of them, another mixture coarsens each graph into soft clusters, for one more
    convolution on the graph of clusters. The readout takes the mean and sum of every layer.

    Only the paper's abstract was checked. Here edge weights do not enter the posteriors, neighbourhoods are
    one hop, and there is one coarsening, to a fixed number of clusters, by one EM step from learned centres.
    """

    layer = Convolution

    def __init__(self, widths: list[int]) -> None:
        super().__init__(widths)
        self.width += widths[-1]
        self.coarsening = Coarsening(widths[-1], widths[-1])

    def forward(self, x: Tensor, edge_index: Tensor, batch: Tensor, tap: Tap, **fields: Tensor) -> Tensor:
        adjacency = Adjacency(edge_index[0], edge_index[1], len(x))
        outputs = self.run(x, adjacency, tap)
        return torch.cat([*outputs, self.coarsening(outputs[-1], adjacency, batch)], dim=1)
