"""MeCo."""

from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from gmlaas_server.defense_parts.finetuning import copy_of, finetune
from gmlaas_server.defense_parts.noisy import DRAWS, NoisyNetwork, NoisyPredictor
from gmlaas_server.defenses.base import ReplacingDefense, State
from gmlaas_server.inference.predictor import Predictor
from gmlaas_shared.backbones import Network, Tap
from gmlaas_shared.datasets import Batch
from gmlaas_shared.graphs.tensors import Graph
from gmlaas_shared.query import Query


class MeCo(ReplacingDefense, frozen=True):
    """MeCo (Wang et al., NeurIPS 2023): a generator with random weights perturbs every query, and a copy of
    the victim is trained to bear that on real data. The loss is the clean cross-entropy, plus that of
    perturbed worst-case inputs, plus `l1_weight` times the distance between clean and perturbed answers.

    Differences: the perturbation comes after the first layer, as in the reprogramming paper, and its size
    is `scale` times that layer's output. The generator's weights vary along four random directions, by draws
    that are keyed by the item. The worst case is one gradient step on the features, not a longer flow.
    """

    summary = "perturbs every query inside a network that is trained to bear that on real data"
    plain_inputs_only = True

    scale: PositiveFloat = Field(default=1.0, description="The perturbation's size, against its layer's.")
    steps: PositiveInt = Field(default=200, description="Training steps.")
    lr: PositiveFloat = Field(default=1e-3, description="The learning rate.")
    ascent: NonNegativeFloat = Field(
        default=0.1, description="The step to the worst case, as a share of each row's length."
    )
    l1_weight: NonNegativeFloat = Field(default=0.1, description="The weight of the loss on changed answers.")

    def fit(self, victim: Predictor, pool: Graph | None) -> State:
        model = Randomised(copy_of(victim), self.scale).to(victim.device)

        def loss(batch: Batch) -> Tensor:
            x = batch.graph.x.detach().requires_grad_()
            clean = batch._replace(graph=replace(batch.graph, x=x)).logits(model.network)
            clean_loss = F.cross_entropy(clean, batch.labels)
            (slope,) = torch.autograd.grad(clean_loss, x, retain_graph=True)
            worst = x.detach() + self.ascent * x.detach().norm(dim=1, keepdim=True) * F.normalize(slope)
            noisy = batch._replace(graph=replace(batch.graph, x=worst)).logits(model)
            distance = (noisy.softmax(1) - clean.softmax(1)).abs().sum(1).mean()
            return clean_loss + F.cross_entropy(noisy, batch.labels) + self.l1_weight * distance

        finetune(model, victim.data, self.steps, self.lr, loss)
        return model.state_dict()

    def attach(self, victim: Predictor, state: State) -> None:
        model = Randomised(copy_of(victim), self.scale).to(victim.device)
        model.load_state_dict(state)
        self._served = NoisyPredictor(model, victim.data)


class Randomised(NoisyNetwork):
    def __init__(self, network: Network, scale: float) -> None:
        super().__init__(network)
        width, self.scale = network.widths[0], scale
        self.mean = nn.Linear(width, width)
        self.directions = nn.Linear(width, DRAWS * width).requires_grad_(False)

    def tap(self, query: Query, draw: Callable[[], Tensor]) -> Tap:
        def perturb(depth: int, h: Tensor) -> Tensor:
            if depth:
                return h
            unit = F.layer_norm(h, h.shape[1:])
            mean, directions = self.mean(unit), self.directions(unit).view(len(h), DRAWS, -1)
            redrawn = mean + (directions * draw()[..., None]).sum(1)
            # A fixed size, or training would shrink the perturbation to nothing.
            size: Tensor = self.scale * h.detach().norm(dim=1, keepdim=True)
            return h + size * F.normalize(redrawn.tanh())

        return perturb
