"""The forms of surrogate for a link model."""

import copy
from dataclasses import replace

import torch
from torch import Tensor

from gmlaas_attacker.surrogates.building import build_network, layers_of, sage_weights
from gmlaas_attacker.surrogates.minibatch import batches, refit
from gmlaas_attacker.surrogates.scales import FeatureScales
from gmlaas_shared.backbones import Network
from gmlaas_shared.card import Card
from gmlaas_shared.graphs.tensors import Graph
from gmlaas_shared.outputs import output_kind

RATE = 0.01
STEPS = 50  # before the forms are judged. The best takes as many again.
BATCH = 4096
# Each form's architecture and layers, and how many of those see no neighbours.
ARCHITECTURES = {"features": ("sage", 2, 2), "sage": ("sage", 3, 1), "gcn": ("gcn", 2, 0)}


class NetworkForm:
    """It keeps what it has learned from round to round, and never learns a held-out answer.

    A first layer that sees no neighbours takes standard features. Any other takes them scaled only, since
    their centre could not be folded into it.
    """

    def __init__(self, card: Card, scales: FeatureScales, arch: str, layers: int, alone: int) -> None:
        self._model, self._alone = build_network(card, arch, hidden=32, layers=layers), alone
        self._scales = scales if alone else FeatureScales(0 * scales.centre, scales.scale)
        for layer in layers_of(self._model)[:alone]:
            _, _, neighbours = sage_weights(layer)
            neighbours.requires_grad_(False).zero_()

    def set_graph(self, graph: Graph) -> None:
        """The pairs that the answers are about."""
        self._graph = replace(graph, x=self._scales.standard(graph.x))

    def trial(self, answers: Tensor, learned: Tensor, judged: Tensor) -> Tensor:
        self._learn(self._model, answers, learned)
        with torch.no_grad():
            return self._graph.take(judged).logits(self._model)

    def final(self, answers: Tensor, rows: Tensor) -> Network:
        model = copy.deepcopy(self._model)
        self._learn(model, answers, rows)
        if self._alone:
            weight, bias, _ = sage_weights(layers_of(model)[0])
            weight.data, bias.data = self._scales.folded(weight.data, bias.data)
        else:  # the first matrix takes the features
            weight = next(each for each in model.parameters() if each.dim() == 2)
            weight.data.div_(self._scales.scale)
        return model

    def _learn(self, model: Network, answers: Tensor, rows: Tensor) -> None:
        def loss_of(batch: Tensor) -> Tensor:
            return output_kind(model.spec).loss(self._graph.take(batch).logits(model), answers[batch])

        adam = torch.optim.AdamW(model.train().parameters(), weight_decay=0.1, fused=True)
        refit(adam, loss_of, rows[batches(len(rows), BATCH, STEPS)], RATE, warm_up=1)
        model.eval()


def network_forms(card: Card, scales: FeatureScales) -> dict[str, NetworkForm]:
    return {name: NetworkForm(card, scales, *shape) for name, shape in ARCHITECTURES.items()}
