"""What a kind of output is. Cards and the HTTP client load kinds, so importing one must not load torch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, ClassVar, Literal

if TYPE_CHECKING:
    from torch import Tensor

    from gmlaas_shared.card import Output
    from gmlaas_shared.protocol import codec
    from gmlaas_shared.query import Answer, Floats


class OutputKind(ABC):
    """What the rows of a model's logits mean. Serving, training and scoring all go through one of these."""

    fewest_outputs: ClassVar[int] = 1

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
