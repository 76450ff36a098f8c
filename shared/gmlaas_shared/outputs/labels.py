"""Several yes-or-no labels for each row."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from statistics import fmean
from typing import TYPE_CHECKING, Literal

import numpy as np
from scipy.special import expit

from gmlaas_shared.card import Output
from gmlaas_shared.errors import Invalid
from gmlaas_shared.outputs.base import OutputKind, described, known_columns, mean_of_known
from gmlaas_shared.outputs.classes import Classes, area_under_curve
from gmlaas_shared.protocol import codec
from gmlaas_shared.query import Answer, Floats

if TYPE_CHECKING:
    from torch import Tensor

ONE_LABEL = Classes()


class Labels(OutputKind):
    """Labels are 0 or 1, [rows, labels], and NaN where a true one is missing. A target may be probabilities.

    Each label is scored as two classes, and the scores are averaged.
    """

    def answer(self, logits: Floats, output: Output) -> Answer:
        return Answer((logits > 0).astype(np.int64), expit(logits) if output == "probs" else None)

    def published(self, answer: Answer, steps: Iterable[Callable[[Floats], Floats]]) -> Answer:
        if answer.probs is None:
            return answer
        probs = answer.probs
        for publish in steps:
            probs = publish(probs)
        # Rounding to one half does not change a label.
        return Answer(np.where(probs == 0.5, answer.labels, probs > 0.5), probs)

    def received(
        self, outputs: Mapping[str, codec.Tensor], rows: int, width: int, scored: bool | None
    ) -> Answer:
        """From `labels`, or scores as `probs`: probabilities, or logits if any lies outside 0 to 1."""
        probs = None if scored is False else outputs.get("probs")
        if probs is not None and probs.shape == (rows, width):
            if not np.isfinite(probs).all():
                raise Invalid("its scores are not finite")
            probs = (probs if probs.min() >= 0 and probs.max() <= 1 else expit(probs)).astype(np.float32)
        else:
            probs = None
        labels = outputs.get("labels", None if probs is None else probs > 0.5)
        if labels is None or labels.shape != (rows, width) or (scored and probs is None):
            wanted = f"labels {'and' if scored else 'or'} scores of shape [{rows}, {width}]"
            raise Invalid(f"expected {wanted}, got {described(outputs)}")
        if not ((labels == 0) | (labels == 1)).all():
            raise Invalid("it has a label that is neither 0 nor 1")
        return Answer(labels.astype(np.int64), probs)

    def guess(self, logits: Tensor, scored: bool) -> Answer:
        return self.answer(logits.numpy(), "probs" if scored else "labels")

    def predict(self, logits: Tensor) -> Tensor:
        return (logits > 0).long()

    def loss(self, logits: Tensor, target: Tensor, reduction: Literal["mean", "none"] = "mean") -> Tensor:
        from torch.nn.functional import binary_cross_entropy_with_logits  # the HTTP client does without torch

        losses = binary_cross_entropy_with_logits(logits, target.to(logits).nan_to_num(), reduction="none")
        return mean_of_known(losses, ~target.isnan(), reduction)

    def agreement(self, predicted: Tensor, reference: Tensor) -> float:
        return fmean(ONE_LABEL.agreement(own, other) for own, other in _columns(predicted, reference))

    def baseline(self, reference: Tensor) -> float:
        return fmean(ONE_LABEL.baseline(column) for _, column in _columns(reference, reference))

    def balanced_agreement(self, predicted: Tensor, reference: Tensor) -> float:
        columns = _varying(predicted, reference) or _columns(predicted, reference)
        return fmean(ONE_LABEL.balanced_agreement(own, other) for own, other in columns)

    def balanced_baseline(self, reference: Tensor) -> float:
        return 0.5 if _varying(reference, reference) else 1.0

    def metrics(self, logits: Tensor, truth: Tensor) -> dict[str, float]:
        areas = [area_under_curve(scores, column) for scores, column in _varying(logits, truth)]
        return {"AUC": fmean(areas)} if areas else {}


def _columns(predicted: Tensor, reference: Tensor) -> list[tuple[Tensor, Tensor]]:
    return [(own, other.long()) for own, other in known_columns(predicted, reference)]


def _varying(predicted: Tensor, reference: Tensor) -> list[tuple[Tensor, Tensor]]:
    """The labels that are not the same in every row. Any constant answer gets the others right."""
    return [(own, other) for own, other in _columns(predicted, reference) if other.min() != other.max()]
