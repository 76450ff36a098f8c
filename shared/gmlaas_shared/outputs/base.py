"""What a kind of output is."""

from abc import ABC, abstractmethod
from typing import Literal

from torch import Tensor

from gmlaas_shared.card import Output
from gmlaas_shared.query import Answer, Floats


class OutputKind(ABC):
    """What the rows of a model's logits mean. Serving, training and scoring all go through one of these."""

    @abstractmethod
    def answer(self, logits: Floats, output: Output) -> Answer:
        """Cut logits, of shape [rows, outputs], down to what a client may see."""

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
