"""Reprogramming at a model's output alone."""

import numpy as np
import torch
from scipy.special import ndtri
from torch import Tensor

from gmlaas_server.defenses.base import Context
from gmlaas_server.defenses.reprogram.similarity import Similarity
from gmlaas_server.inference.predictor import Predictor
from gmlaas_shared.query import Floats, Query


class NoisyOutput(Predictor):
    """Eq. 4 on the logits, where the noise needs no training to cancel them and give `lead + draws @ mixing`.

    For an imported model, whose skip connections may carry the signal around any noised layer.
    """

    def __init__(self, victim: Predictor, similarity: Similarity, lead: Tensor, mixing: Tensor) -> None:
        super().__init__(victim.network, victim.data)
        self._similarity, self._lead, self._mixing = similarity, lead.cpu().numpy(), mixing.cpu().numpy()

    def logits(self, query: Query) -> Floats:
        logits = super().logits(query)
        with torch.inference_mode():
            by_node = None if query.x is None else self._similarity.scales(query)
        if by_node is None:
            return logits
        scales = by_node.numpy()
        if query.pairs is not None:
            scales = scales[query.pairs].max(0)
        elif query.batch is not None:
            scales = scales[np.searchsorted(query.batch, np.arange(query.rows))]
        noise = self._lead + ndtri(Context(0, self.secret).draws(query).clip(min=1e-9)) @ self._mixing
        return np.asarray((1 - scales) * logits + scales * noise, np.float32)
