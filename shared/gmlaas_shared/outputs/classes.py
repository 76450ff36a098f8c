"""One class for each row."""

from typing import Literal

import torch.nn.functional as F
from scipy.special import softmax
from torch import Tensor

from gmlaas_shared.card import Output
from gmlaas_shared.outputs.base import OutputKind
from gmlaas_shared.query import Answer, Floats


class Classes(OutputKind):
    """Labels are class numbers, [rows]. A target may also be probabilities, [rows, classes]."""

    def answer(self, logits: Floats, output: Output) -> Answer:
        if output == "labels":
            return Answer(logits.argmax(1))
        probs = softmax(logits, axis=1)
        return Answer(probs.argmax(1), probs)

    def predict(self, logits: Tensor) -> Tensor:
        return logits.argmax(1)

    def loss(self, logits: Tensor, target: Tensor, reduction: Literal["mean", "none"] = "mean") -> Tensor:
        return F.cross_entropy(logits, target, reduction=reduction)

    def agreement(self, predicted: Tensor, reference: Tensor) -> float:
        return int((predicted == reference).sum()) / len(reference)

    def baseline(self, reference: Tensor) -> float:
        return int(reference.bincount().max()) / len(reference)
