"""The forms of surrogate for a node model."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.nn.conv.gcn_conv import gcn_norm

from gmlaas_attacker.surrogates.building import LayerWeights, linear_gcn, network_of
from gmlaas_attacker.surrogates.forms.selection import HELD_OUT
from gmlaas_attacker.surrogates.lbfgs import classify, fit_classifier
from gmlaas_attacker.surrogates.scales import FeatureScales
from gmlaas_shared.backbones import Network
from gmlaas_shared.backbones.adjacency import Adjacency
from gmlaas_shared.graphs.tensors import Graph


class HopMixture(NamedTuple):
    mixes: list[list[float]]  # each input, as a mix of a node's features and their means over 1 and 2 hops
    hidden: int = 0
    least: int = HELD_OUT  # the answers from which it is tried


# In order of preference. The last has no mixes, since it weighs neighbours by their degrees.
MIXTURES = {
    "features": HopMixture([[1, 0, 0]], least=0),
    "smoothed": HopMixture([[0.4, 0.4, 0.4]]),
    "sage": HopMixture([[1, 0, 0], [0, 0.7, 0], [0, 0, 0.5]]),
    "deep": HopMixture([[1, 0, 0], [0, 1, 0]], hidden=16, least=200),
    "gcn": HopMixture([]),
}


class NodeForm(NamedTuple):
    mixture: HopMixture
    inputs: Tensor  # a row for each answer
    scales: FeatureScales

    def trial(self, answers: Tensor, learned: Tensor, judged: Tensor) -> Tensor:
        layers = fit_classifier(self.inputs[learned], answers[learned], self.mixture.hidden)
        return classify(self.inputs[judged], layers)

    def final(self, answers: Tensor, rows: Tensor) -> Network:
        layers = fit_classifier(self.inputs[rows], answers[rows], self.mixture.hidden)
        if self.mixture.mixes:
            return as_sage(self.mixture, layers, self.scales)
        return linear_gcn(*self.scales.folded(layers[0][:, :-1], layers[0][:, -1]))


def node_forms(graph: Graph, nodes: Tensor, answers: Tensor, scales: FeatureScales) -> dict[str, NodeForm]:
    """The forms for which these `answers` about `nodes` are enough."""
    mean = Adjacency(graph.edge_index[0], graph.edge_index[1], graph.node_count).averaging()
    # The constant column tells a node without neighbours from one with average neighbours.
    own = F.pad(scales.standard(graph.x), (0, 1), value=1)
    near = mean @ own
    hops = torch.stack([own[nodes], near[nodes], (mean @ near)[nodes]], 1)
    edges, norms = gcn_norm(graph.edge_index, num_nodes=graph.node_count)
    normalised = Adjacency(edges[0], edges[1], graph.node_count, norms)
    # A GCN has no layer before it mixes nodes, so it can only be centred afterwards.
    convolved = F.pad(scales.standard((normalised @ (normalised @ graph.x))[nodes]), (0, 1), value=1)
    forms = {}
    for name, mixture in MIXTURES.items():
        if answers.any(1).sum() >= mixture.least:
            inputs = (hops.new_tensor(mixture.mixes) @ hops).flatten(1) if mixture.mixes else convolved
            forms[name] = NodeForm(mixture, inputs, scales)
    return forms


def as_sage(mixture: HopMixture, layers: list[Tensor], scales: FeatureScales) -> Network:
    """Four layers: standardise and project, average twice, and classify.

    A value passes a ReLU as relu(a) - relu(-a). The layers hold `a0, a1, a2`, then `a0, a1 + mean(a2)`,
    and then `a0 + mean(a1 + mean(a2))`.
    """
    units, features = len(layers[0]), len(scales.scale)
    mixes = torch.tensor(mixture.mixes).float()
    by_hop = torch.einsum("mh,umf->huf", mixes, layers[0].view(units, -1, features + 1))
    weight, bias = scales.folded(by_hop.flatten(0, 1)[:, :-1], by_hop.flatten(0, 1)[:, -1])
    signs = torch.tensor([[1.0, -1], [-1, 1]])

    def moved(*moves: tuple[int, int]) -> Tensor:
        blocks = torch.zeros(3, 3)
        for target, source in moves:
            blocks[target, source] = 1
        return torch.kron(signs, torch.kron(blocks, torch.eye(units)))

    head = F.pad(layers[1], (0, 5 * units)) if mixture.hidden else moved((0, 0))[:units]
    first, no_bias = torch.cat([weight, -weight]), torch.zeros(6 * units)
    convs = [
        LayerWeights(first, torch.cat([bias, -bias]), neighbours=0 * first),
        LayerWeights(moved((0, 0), (1, 1)), no_bias, neighbours=moved((1, 2))),
        LayerWeights(moved((0, 0)), no_bias, neighbours=moved((0, 1))),
        LayerWeights(head, torch.zeros(len(head)), neighbours=0 * head),
    ]
    return network_of("sage", convs)
