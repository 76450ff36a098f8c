"""Adaptive Misinformation."""

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field, PositiveFloat, PositiveInt
from scipy.special import log_expit, log_softmax
from torch import Tensor

from gmlaas_server.defense_parts.finetuning import copy_of, finetune, part, prefixed, proxy_of
from gmlaas_server.defense_parts.outliers import draw_outliers
from gmlaas_server.defenses.base import ReplacingDefense, State
from gmlaas_server.inference.predictor import Predictor
from gmlaas_shared.datasets import Batch
from gmlaas_shared.graphs.tensors import Graph
from gmlaas_shared.models.imported.network import ImportedNetwork
from gmlaas_shared.query import Floats, Query


class Misinformation(ReplacingDefense, frozen=True):
    """Adaptive Misinformation (Kariyappa and Qureshi, CVPR 2020).

    A copy `f` of the victim is trained to be unsure about outliers (outlier exposure), and a second network
    `g` to be wrong, on `-log(1 - g_true)`. The answer is `(1 - a) f + a g`, with
    `a = sigmoid(sharpness (tau - max f))`.

    Differences: `f` is fine-tuned from the victim, not trained anew, and `tau` is the `false_alarms`
    quantile of its confidence on validation data.
    """

    summary = "answers the inputs that it is unsure about from a network trained to be wrong"
    randomised = False
    plain_inputs_only = True
    adjustable = frozenset({"false_alarms", "sharpness"})

    steps: PositiveInt = Field(default=200, description="Training steps.")
    lr: PositiveFloat = Field(default=2e-3, description="The learning rate.")
    exposure: PositiveFloat = Field(default=0.5, description="The weight of the outliers' loss.")
    false_alarms: float = Field(default=0.05, ge=0, le=1, description="The share of real rows misled.")
    sharpness: PositiveFloat = Field(default=1000.0, description="Of the switch to wrong answers (nu).")

    def fit(self, victim: Predictor, pool: Graph | None) -> State:
        data, exposed, liar = victim.data, copy_of(victim), proxy_of(victim)
        real = data if isinstance(exposed, ImportedNetwork) else data.sparse()
        val, held_out = real.select(data.val), draw_outliers(data, pool)

        def exposure_loss(batch: Batch, outliers: Graph) -> Tensor:
            from_uniform = -outliers.logits(exposed).log_softmax(1).mean()
            return F.cross_entropy(batch.logits(exposed), batch.labels) + self.exposure * from_uniform

        def lying_loss(batch: Batch) -> Tensor:
            logits = batch.logits(liar)
            others = logits.scatter(1, batch.labels[:, None], -torch.inf)
            return (logits.logsumexp(1) - others.logsumexp(1)).mean()

        finetune(
            exposed,
            real,
            self.steps,
            self.lr,
            loss=lambda batch: exposure_loss(batch, draw_outliers(data, pool)),
            score=lambda: -float(exposure_loss(val, held_out)),
        )
        finetune(liar, real, -(-self.steps // 2), self.lr, lying_loss, lambda: -float(lying_loss(val)))
        with torch.no_grad():
            confidences = val.logits(exposed).softmax(1).amax(1)
        networks = prefixed("exposed", exposed.state_dict()) | prefixed("liar", liar.state_dict())
        return networks | {"confidences": confidences}

    def attach(self, victim: Predictor, state: State) -> None:
        exposed, liar = copy_of(victim, part("exposed", state)), proxy_of(victim, part("liar", state))
        tau = float(state["confidences"].quantile(self.false_alarms))
        self._served = _Mixture(
            Predictor(exposed, victim.data), Predictor(liar, victim.data), tau, self.sharpness
        )


class _Mixture(Predictor):
    def __init__(self, exposed: Predictor, liar: Predictor, tau: float, sharpness: float) -> None:
        super().__init__(exposed.network, exposed.data)
        self._liar, self._tau, self._sharpness = liar, tau, sharpness

    def open(self, secret: bytes) -> None:
        super().open(secret)
        self._liar.open(secret)

    def logits(self, query: Query) -> Floats:
        honest = log_softmax(super().logits(query), axis=1)
        wrong = log_softmax(self._liar.logits(query), axis=1)
        doubt = self._sharpness * (self._tau - np.exp(honest.max(1, keepdims=True)))
        return np.asarray(np.logaddexp(log_expit(-doubt) + honest, log_expit(doubt) + wrong), np.float32)
