"""The attacker who knows that the victim is reprogrammed."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.utils import degree, scatter

from gmlaas_attacker.attacks import Situation, Variant
from gmlaas_attacker.attacks.knockoff.attack import Knockoff
from gmlaas_attacker.oracle import Oracle
from gmlaas_attacker.surrogates.refitter import RefitSettings, Refitter
from gmlaas_shared.graphs.tensors import Graph

DEGREES = 8  # larger ones are counted together
WIDTH = 16
PRICE = 0.1  # of noise as large as the activations, in nats


class Aware(Knockoff, frozen=True):
    """The adaptive attacker of the reprogramming paper's C.4: `knockoff`, with learnable noise on each of
    the surrogate's layers in training. The noise can explain what the defense did, and is then left behind.

    The paper gives no more detail than that. Here the noise depends on the layer's output, and is scaled by
    a learned function of the graph's structure, since the attacker cannot measure similarity to training
    graphs. Real graphs get none. Noise has a price, so that the surrogate keeps what it can explain alone.
    """

    summary = "asks about another dataset, and learns noise that explains what a defense did"
    tasks = ("graph",)

    @classmethod
    def variants(cls, situation: Situation) -> Iterator[Variant]:
        return iter(())  # it is made for one defense, so an audit runs it only when asked to

    def refitter(self, oracle: Oracle) -> Refitter:
        return NoisyRefitter(oracle, self)


class NoisyRefitter(Refitter):
    def __init__(self, oracle: Oracle, settings: RefitSettings) -> None:
        super().__init__(oracle, settings)
        widths = self.model.widths
        self.gate = _mlp(DEGREES + 2 + self.card.features, len(widths))
        self.noises = nn.ModuleList(_mlp(width, width) for width in widths)
        self.adam.add_param_group({"params": [*self.gate.parameters(), *self.noises.parameters()]})

    def forward(self, graphs: Graph, real: Tensor) -> tuple[Tensor, Tensor | float]:
        scales = (self.gate(_outline(graphs)).sigmoid() * ~real[:, None])[graphs.owners]
        sizes = []

        def tap(depth: int, h: Tensor) -> Tensor:
            noise: Tensor = scales[:, depth, None] * self.noises[depth](h)
            sizes.append(noise.square().mean() / (h.detach().square().mean() + 1e-8))
            return h + noise

        h = self.model.embed(graphs.x, graphs.edge_index, graphs.owners, tap, **graphs.edge_fields())
        # Where real graphs pin the surrogate down, the noise may take all of the rest.
        return self.model.readout(h, graphs.owners), 0.0 if real.any() else PRICE * torch.stack(sizes).mean()


def _outline(graphs: Graph) -> Tensor:
    """Each graph's degree distribution, mean features and size."""
    degrees = degree(graphs.edge_index[1], len(graphs.x), torch.long).clamp(max=DEGREES)
    shares = scatter(torch.cat([F.one_hot(degrees, DEGREES + 1), graphs.x], 1), graphs.owners, reduce="mean")
    return torch.cat([4 * shares, graphs.sizes.log()[:, None] - 3], 1)


def _mlp(inputs: int, outputs: int) -> nn.Module:
    last = nn.Linear(WIDTH, outputs)
    for weight in last.parameters():
        nn.init.zeros_(weight)
    return nn.Sequential(nn.Linear(inputs, WIDTH), nn.ReLU(), last)
