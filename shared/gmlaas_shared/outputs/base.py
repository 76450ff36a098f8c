"""What a kind of output is. Cards and the HTTP client load kinds, so importing one must not load torch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, ClassVar, Literal

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

    from gmlaas_shared.card import Output
    from gmlaas_shared.protocol import codec
    from gmlaas_shared.query import Answer, Floats

ROUNDING = 1e-4  # a probability that moved by less may only have been computed in another order


class OutputKind(ABC):
    """What the rows of a model's logits mean. Serving, training and scoring all go through one of these."""

    fewest_outputs: ClassVar[int] = 1
    agreement_name: ClassVar[str] = "accuracy"  # against true labels

    def output_names(self, output: Output) -> list[str]:
        """The tensors of an answer."""
        return ["labels", "probs"] if output == "probs" else ["labels"]

    def row_shape(self, name: str, width: int) -> list[int]:
        """Of one row of such a tensor, for a model with `width` outputs."""
        return [width]

    @abstractmethod
    def answer(self, logits: Floats, output: Output) -> Answer:
        """Cut logits, of shape [rows, outputs], down to what a client may see."""

    @abstractmethod
    def published(self, answer: Answer, steps: Iterable[Callable[[Floats], Floats]]) -> Answer:
        """The answer after each defense's `publish`."""

    @abstractmethod
    def received(
        self, outputs: Mapping[str, codec.Tensor], rows: int, width: int, scored: bool | None
    ) -> Answer:
        """Check a server's outputs, or raise Invalid. `scored`: whether there must be scores, if known."""

    @abstractmethod
    def guess(self, logits: Tensor, scored: bool) -> Answer:
        """A surrogate's logits as an answer, in place of one that the server did not give."""

    @abstractmethod
    def predict(self, logits: Tensor) -> Tensor:
        """What the model says of each row, in the form of the true labels."""

    @abstractmethod
    def loss(self, logits: Tensor, target: Tensor, reduction: Literal["mean", "none"] = "mean") -> Tensor:
        """Against true labels, or against another model's answers."""

    @abstractmethod
    def agreement(self, predicted: Tensor, reference: Tensor) -> float:
        """At most 1. It is accuracy against true labels, and fidelity against the victim's predictions."""

    @abstractmethod
    def baseline(self, reference: Tensor) -> float:
        """The agreement that the best constant answer gets, with no query."""

    @abstractmethod
    def balanced_agreement(self, predicted: Tensor, reference: Tensor) -> float:
        """As `agreement`, but rare answers count as much as common ones."""

    @abstractmethod
    def balanced_baseline(self, reference: Tensor) -> float:
        """The balanced agreement of the best constant answer."""

    @abstractmethod
    def metrics(self, logits: Tensor, truth: Tensor) -> dict[str, float]:
        """What owners of such models report beside `agreement`, such as AUC."""

    def changed(self, true: Answer, served: Answer) -> int:
        """The rows in which the client can see a difference."""
        differs = (true.labels != served.labels).reshape(len(true.labels), -1).any(1)
        if true.probs is not None and served.probs is not None:
            differs |= ~(np.abs(true.probs - served.probs) <= ROUNDING).all(1)
        return int(np.count_nonzero(differs))


def described(outputs: Mapping[str, codec.Tensor]) -> dict[str, str]:
    """For an error about a server's outputs."""
    return {name: f"{tensor.dtype}{list(tensor.shape)}" for name, tensor in outputs.items()}


def mean_of_known(losses: Tensor, known: Tensor, reduction: Literal["mean", "none"]) -> Tensor:
    """Reduce losses of shape [rows, outputs], to one for each row or one in all."""
    losses = losses * known
    if reduction == "none":
        return losses.sum(1) / known.sum(1).clamp(min=1)
    return losses.sum() / known.sum().clamp(min=1)


def known_columns(predicted: Tensor, reference: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Each output's predictions and reference, without the rows whose reference is missing."""
    columns = []
    for own, other in zip(predicted.T, reference.T, strict=True):
        known = ~other.isnan()
        if known.any():
            columns.append((own[known], other[known]))
    return columns
