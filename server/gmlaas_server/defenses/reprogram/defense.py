"""The settings and training of both kinds of reprogramming."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn

from gmlaas_server.defense_parts.finetuning import copy_of, finetune, part, prefixed
from gmlaas_server.defense_parts.noisy import DRAWS, NoisyPredictor, fresh_draws, per_node
from gmlaas_server.defense_parts.outliers import draw_outliers
from gmlaas_server.defenses.base import ReplacingDefense, State
from gmlaas_server.defenses.reprogram.model import (
    CancellingNoise,
    LearnedNoise,
    NoisyOutput,
    RandomNoise,
    Reprogrammed,
)
from gmlaas_server.defenses.reprogram.nearest import NearestGraph, NearestNode
from gmlaas_server.defenses.reprogram.similarity import MeanCosine, Similarity
from gmlaas_server.inference.predictor import Predictor
from gmlaas_server.offline.training import descend
from gmlaas_shared.datasets import Batch, Dataset
from gmlaas_shared.errors import BadSetting
from gmlaas_shared.graphs.tensors import Graph
from gmlaas_shared.models.imported.network import ImportedNetwork
from gmlaas_shared.outputs import output_kind

LEAD = 2.0  # of the commonest class in an outlier's logits, whose deviation is 1


class Reprogramming(ReplacingDefense, frozen=True):
    randomised = False
    plain_inputs_only = True

    layers: PositiveInt | None = Field(
        default=None,
        description="The last this many get noise (L_R). By default all, as fewer let more through.",
    )
    steps: PositiveInt = Field(default=300, description="Training steps.")
    lr: PositiveFloat = Field(default=2e-3, description="The learning rate.")

    def _model(
        self, victim: Predictor, noise: type[nn.Module], similarity: Similarity | None
    ) -> Reprogrammed:
        depth = len(victim.network.widths)
        if (self.layers or 0) > depth:
            raise BadSetting(f"layers is {self.layers}, but the model has only {depth} that can take noise")
        return Reprogrammed(copy_of(victim), noise, self.layers or depth, similarity).to(victim.device)


class Published(Reprogramming, frozen=True):
    """Eq. 4 to 7 and Algorithm 2 of "Defending against model extraction for GNNs with model reprogramming".

    A copy of the victim spends half of the steps on the task loss. Then its weights and the noise descend
    the task loss on training data, minus `weight` times the KL divergence from the victim on outliers.

    Differences from the paper:
    - Each row's divergence is capped, since it has no maximum.
    - The first phase goes on from the trained victim, and each phase keeps its best validation epoch.
    - The paper does not define the noise's network, the structure features or their unsupervised training.
      See `LearnedNoise`, `structure_of` and `StructureEmbedding`. The features are standardised.
    - For node and link models, "a graph" is a connected component, and outliers are generated.
    """

    summary = "adds learned noise to each layer, the more the less a query's structure is like the real"

    weight: PositiveFloat = Field(default=1.0, description="Of the divergence on outliers (lambda_1).")
    cap: PositiveFloat = Field(default=5.0, description="On each row's divergence.")
    learned: bool = Field(default=True, description="Learn the noise. False is an ablation of Table 9.")
    structure: bool = Field(default=True, description="Scale noise by structure. False is an ablation too.")

    def fit(self, victim: Predictor, pool: Graph | None) -> State:
        data, model = victim.data, self._build(victim, {})
        if model.similarity:
            model.similarity.fit(victim, pool)
        val, held_out = data.select(data.val), draw_outliers(data, pool)
        train = partial(finetune, data=data, steps=-(-self.steps // 2), lr=self.lr)

        def task_loss(network: nn.Module, batch: Batch) -> Tensor:
            return output_kind(data).loss(batch.logits(network), batch.labels)

        def total_loss(batch: Batch, outliers: Graph) -> Tensor:
            with torch.no_grad():
                original = outliers.logits(victim.network).log_softmax(1)
            served = outliers.logits(model).log_softmax(1)
            divergence = F.kl_div(original, served, reduction="none", log_target=True).sum(1)
            return task_loss(model, batch) - self.weight * divergence.clamp(max=self.cap).mean()

        train(model.network, loss=partial(task_loss, model.network))
        train(
            model,
            loss=lambda batch: total_loss(batch, draw_outliers(data, pool)),
            score=lambda: -float(total_loss(val, held_out)),
        )
        similarity = model.similarity.state if model.similarity else {}
        return prefixed("model", model.state_dict()) | prefixed("similarity", similarity)

    def attach(self, victim: Predictor, state: State) -> None:
        model = self._build(victim, part("similarity", state))
        model.load_state_dict(part("model", state))
        self._served = NoisyPredictor(model, victim.data)

    def _build(self, victim: Predictor, similarity: State) -> Reprogrammed:
        cosine = MeanCosine(similarity, len(victim.network.widths)) if self.structure else None
        return self._model(victim, LearnedNoise if self.learned else RandomNoise, cosine)


class Reprogram(Reprogramming, frozen=True):
    """Reprogramming with the published method's weak points repaired. `Published` is the paper's own.

    It is still eq. 4: learned noise on each layer, scaled by the query's unlikeness to the training graphs.

    Differences from the paper:
    - The mean cosine hardly tells graphs apart. Here the scale is a calibrated nearest-neighbour distance,
      and is one for all layers, since a clean layer would leak. It sees features too, and for node and link
      models nothing else. For graph models a classifier, trained on the outliers, backs it up.
    - The farthest answer from the victim's is its opposite, which a two-class surrogate can invert. Here the
      noise learns answers that are independent of the victim's: random, and mostly one class, the commonest
      in training.
    - Real queries get no noise, so the weights need no repair. They stay the victim's, which takes the place
      of the first phase and of the task loss. Ids on the hosted graph are answered by the victim.
    - An imported model gets the noise on its logits alone. See `NoisyOutput`.
    """

    summary = "scrambles the answers to inputs that are unlike the training data"
    adjustable = frozenset({"false_alarms"})

    steps: PositiveInt = Field(default=150, description="Training steps.")
    lr: PositiveFloat = Field(default=1e-2, description="The learning rate.")
    false_alarms: float = Field(
        default=0.02, ge=0, le=1, description="The share of real queries that get noise."
    )

    @classmethod
    def as_candidate(cls, queries_per_key: int) -> dict[str, Any]:
        return {}

    def fit(self, victim: Predictor, pool: Graph | None) -> State:
        data, similarity = victim.data, self._similarity(victim, {})
        if isinstance(victim.network, ImportedNetwork):
            if self.layers:
                raise BadSetting("layers does not apply to an imported model, whose noise is on its logits")
            similarity.fit(victim, pool)
            return _target(data) | prefixed("similarity", similarity.state)
        model = self._model(victim, CancellingNoise, similarity).eval()
        similarity.fit(victim, pool)
        model.network.requires_grad_(False)
        lead, mixing = _target(data).values()

        def loss(step: int) -> Tensor:
            outliers = draw_outliers(data, pool if step % 2 else None).arrays()
            draws = fresh_draws(outliers)
            tap = model.scaled_tap(torch.ones(1, 1), per_node(draws, outliers), outliers.get("batch"))
            by_row = draws[outliers["pairs"]].sum(0) / 2**0.5 if "pairs" in outliers else draws
            return F.cross_entropy(model.network(**outliers, tap=tap), (lead + by_row @ mixing).softmax(1))

        descend(torch.optim.Adam(model.noises.parameters(), self.lr), loss, self.steps, anneal=True)
        return prefixed("noises", model.noises.state_dict()) | prefixed("similarity", similarity.state)

    def attach(self, victim: Predictor, state: State) -> None:
        similarity = self._similarity(victim, part("similarity", state))
        if isinstance(victim.network, ImportedNetwork):
            self._served = NoisyOutput(victim, similarity, state["lead"], state["mixing"])
            return
        model = self._model(victim, CancellingNoise, similarity)
        model.noises.load_state_dict(part("noises", state))
        self._served = NoisyPredictor(model, victim.data)
        if victim.data.task != "graph":
            self._served.hosted = victim.hosted

    def _similarity(self, victim: Predictor, state: State) -> Similarity:
        return (NearestGraph if victim.data.task == "graph" else NearestNode)(state, self.false_alarms)


def _target(data: Dataset) -> State:
    """An outlier's logits are to be `lead + draws @ mixing`."""
    return {
        "lead": LEAD * F.one_hot(data.y[data.train].mode().values, data.classes),
        "mixing": F.normalize(torch.randn(DRAWS, data.classes, device=data.x.device), dim=0),
    }
