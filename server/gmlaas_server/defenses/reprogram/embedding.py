"""The learned embedding of structure (appendix B.3)."""

from collections.abc import Iterable
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gmlaas_server.defense_parts.structure import DESCRIPTORS, Structure
from gmlaas_server.offline.training import descend
from gmlaas_shared.backbones.adjacency import Adjacency

WIDTH = 8
STEPS = 150
STEP_EDGES = 40_000  # a larger query is not worth a step


class StructureEmbedding(nn.Module):
    """A small GNN on degrees and clustering, as deep as the victim. It needs no labels: each of its layers
    learns to give back the descriptors of the graph from its mean over the nodes.
    """

    def __init__(self, layers: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(2 * a, b) for a, b in pairwise([2, *[WIDTH] * layers]))

    def forward(self, structure: Structure, neighbours: Adjacency) -> Tensor:
        """[groups, layers, WIDTH]"""
        degrees = torch.from_numpy(structure.degrees)
        h, outputs = torch.stack([degrees.log1p(), torch.from_numpy(structure.clustering)], dim=1), []
        for layer in self.layers:
            outputs.append(h := layer(torch.cat([h, neighbours @ h], dim=1)).tanh())
        return group_means(torch.stack(outputs, dim=1), structure)

    def learn(self, structures: Iterable[Structure]) -> None:
        examples = sorted(structures, key=lambda each: each.edges.shape[1])
        examples = [each for each in examples if each.edges.shape[1] <= STEP_EDGES] or examples[:1]
        every = torch.cat([torch.from_numpy(each.descriptors) for each in examples])
        centre, spread = every.mean(0), every.std(0, correction=0) + 0.05
        decoder = nn.Parameter(torch.randn(len(self.layers), WIDTH, DESCRIPTORS) / WIDTH)
        offset = nn.Parameter(torch.zeros(len(self.layers), DESCRIPTORS))
        order = torch.randint(len(examples), (STEPS,)).tolist()

        def loss(step: int) -> Tensor:
            example = examples[order[step]]
            wanted = (torch.from_numpy(example.descriptors) - centre) / spread
            decoded = torch.einsum("glw,lwd->gld", self(example, averaging(example)), decoder) + offset
            return F.mse_loss(decoded, wanted[:, None].expand_as(decoded))

        descend(torch.optim.Adam([*self.parameters(), decoder, offset], lr=0.02), loss, STEPS)


def averaging(structure: Structure) -> Adjacency:
    (source, target), degrees = torch.from_numpy(structure.edges), torch.from_numpy(structure.degrees)
    return Adjacency(target, source, len(degrees), 1 / degrees[source])


def group_means(values: Tensor, structure: Structure) -> Tensor:
    sizes = torch.from_numpy(structure.sizes)
    sums = values.new_zeros(len(sizes), *values.shape[1:])
    sums = sums.index_add(0, torch.from_numpy(structure.groups), values)
    return sums / sizes.view(-1, *[1] * (values.dim() - 1))
