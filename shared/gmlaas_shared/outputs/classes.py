"""One class for each row."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Literal

import numpy as np
from scipy.special import softmax

from gmlaas_shared.card import Output
from gmlaas_shared.errors import Invalid
from gmlaas_shared.outputs.base import OutputKind, described
from gmlaas_shared.protocol import codec
from gmlaas_shared.query import Answer, Floats

if TYPE_CHECKING:
    from torch import Tensor


class Classes(OutputKind):
    """Labels are class numbers, [rows]. A target may also be probabilities, [rows, classes]."""

    fewest_outputs = 2

    def row_shape(self, name: str, width: int) -> list[int]:
        return [] if name == "labels" else [width]

    def answer(self, logits: Floats, output: Output) -> Answer:
        if output == "labels":
            return Answer(logits.argmax(1))
        probs = softmax(logits, axis=1)
        return Answer(probs.argmax(1), probs)

    def published(self, answer: Answer, steps: Iterable[Callable[[Floats], Floats]]) -> Answer:
        if answer.probs is None:
            return answer
        probs = answer.probs
        for publish in steps:
            probs = publish(probs)
        return Answer(probs.argmax(1), probs)

    def received(
        self, outputs: Mapping[str, codec.Tensor], rows: int, width: int, scored: bool | None
    ) -> Answer:
        """From `labels`, or scores as `probs`."""
        probs = None
        if (scores := outputs.get("probs")) is not None and scored is not False:
            fits = scores.shape == (rows, width) and scores.dtype.kind == "f"
            probs = _probabilities(scores) if fits else None
        labels = outputs.get("labels", None if probs is None else probs.argmax(1))
        if labels is None or labels.shape not in [(rows,), (rows, 1)] or (scored and probs is None):
            wanted = f"labels of shape [{rows}] {'and' if scored else 'or'} scores of shape [{rows}, {width}]"
            raise Invalid(f"expected {wanted}, got {described(outputs)}")
        if not (labels.min() >= 0 and labels.max() < width and (labels % 1 == 0).all()):
            raise Invalid(f"it has a label that is not a whole number from 0 to {width - 1}")
        return Answer(labels.ravel().astype(np.int64), probs)

    def guess(self, logits: Tensor, scored: bool) -> Answer:
        return Answer(logits.argmax(1).numpy(), logits.softmax(1).numpy() if scored else None)

    def predict(self, logits: Tensor) -> Tensor:
        return logits.argmax(1)

    def loss(self, logits: Tensor, target: Tensor, reduction: Literal["mean", "none"] = "mean") -> Tensor:
        from torch.nn.functional import cross_entropy  # the HTTP client does without torch

        return cross_entropy(logits, target, reduction=reduction)

    def agreement(self, predicted: Tensor, reference: Tensor) -> float:
        return int((predicted == reference).sum()) / len(reference)

    def baseline(self, reference: Tensor) -> float:
        return int(reference.bincount().max()) / len(reference)

    def balanced_agreement(self, predicted: Tensor, reference: Tensor) -> float:
        """The mean, over the classes that occur in `reference`, of the agreement on each."""
        counts = reference.bincount()
        hits = reference[predicted == reference].bincount(minlength=len(counts))
        return float((hits.double() / counts)[counts > 0].mean())

    def balanced_baseline(self, reference: Tensor) -> float:
        return 1 / len(reference.unique())

    def metrics(self, logits: Tensor, truth: Tensor) -> dict[str, float]:
        if logits.shape[1] != 2 or len(truth.unique()) != 2:
            return {}
        return {"AUC": area_under_curve(logits[:, 1] - logits[:, 0], truth)}


def area_under_curve(scores: Tensor, truth: Tensor) -> float:
    from sklearn.metrics import roc_auc_score  # slow to import

    return float(roc_auc_score(truth.cpu().numpy(), scores.detach().cpu().numpy()))


@np.errstate(all="ignore")  # the result is checked
def _probabilities(scores: codec.Tensor) -> codec.Tensor:
    """From probabilities, log-probabilities or logits."""
    if not (scores.min() >= 0 and np.abs(scores.sum(1) - 1).max() <= 0.02):
        scores = np.exp(scores - scores.max(1, keepdims=True))
        scores /= scores.sum(1, keepdims=True)
    if not np.isfinite(scores).all():
        raise Invalid("its scores are not finite")
    return scores.astype(np.float32)
