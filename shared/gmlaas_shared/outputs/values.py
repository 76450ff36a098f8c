"""One or more numbers for each row: regression."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from statistics import fmean
from typing import TYPE_CHECKING, Literal

import numpy as np

from gmlaas_shared.card import Output
from gmlaas_shared.errors import Invalid
from gmlaas_shared.outputs.base import OutputKind, described, known_columns, mean_of_known
from gmlaas_shared.protocol import codec
from gmlaas_shared.query import Answer, Floats

if TYPE_CHECKING:
    from torch import Tensor


class Values(OutputKind):
    """Labels are numbers, [rows, outputs], and NaN where a true one is missing. The logits are the answer.

    Agreement is R², the share of the reference's variance that is explained, averaged over the outputs.
    An output that is no better than the reference's mean counts as 0.
    """

    agreement_name = "R²"

    def output_names(self, output: Output) -> list[str]:
        return ["values"]

    def answer(self, logits: Floats, output: Output) -> Answer:
        return Answer(logits.astype(np.float32))  # a copy, as a defense may change the logits in place

    def published(self, answer: Answer, steps: Iterable[Callable[[Floats], Floats]]) -> Answer:
        values = answer.labels
        for publish in steps:
            values = publish(values)
        return Answer(values)

    @np.errstate(over="ignore")  # the result is checked
    def received(
        self, outputs: Mapping[str, codec.Tensor], rows: int, width: int, scored: bool | None
    ) -> Answer:
        values = outputs.get("values")
        if values is not None and values.ndim == 1:
            values = values[:, None]
        if values is None or values.shape != (rows, width):
            raise Invalid(f"expected values of shape [{rows}, {width}], got {described(outputs)}")
        values = values.astype(np.float32)
        if not np.isfinite(values).all():
            raise Invalid("its values are not finite")
        return Answer(values)

    def guess(self, logits: Tensor, scored: bool) -> Answer:
        return Answer(logits.numpy())

    def predict(self, logits: Tensor) -> Tensor:
        return logits

    def loss(self, logits: Tensor, target: Tensor, reduction: Literal["mean", "none"] = "mean") -> Tensor:
        return mean_of_known((logits - target.nan_to_num()).square(), ~target.isnan(), reduction)

    def agreement(self, predicted: Tensor, reference: Tensor) -> float:
        return fmean(_explained(own, other) for own, other in known_columns(predicted, reference))

    def baseline(self, reference: Tensor) -> float:
        return self.agreement(reference.double().nanmean(0).expand_as(reference), reference)

    def balanced_agreement(self, predicted: Tensor, reference: Tensor) -> float:
        """R² itself, which no constant answer can flatter."""
        return self.agreement(predicted, reference)

    def balanced_baseline(self, reference: Tensor) -> float:
        return self.baseline(reference)

    def metrics(self, logits: Tensor, truth: Tensor) -> dict[str, float]:
        errors = (logits - truth)[~truth.isnan()].double()
        return {"MAE": float(errors.abs().mean()), "RMSE": float(errors.square().mean().sqrt())}


def _explained(predicted: Tensor, reference: Tensor) -> float:
    reference = reference.double()
    error = float((predicted - reference).square().sum())
    spread = float((reference - reference.mean()).square().sum())
    if error == 0:
        return 1.0
    return 1 - error / spread if error < spread else 0.0
