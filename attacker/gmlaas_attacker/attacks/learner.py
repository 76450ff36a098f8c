"""The settings and loss that TRIDENT and its baselines share, so that all are tuned over one space."""

from collections.abc import Iterable, Iterator

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from gmlaas_attacker.answers import answered_rows
from gmlaas_attacker.attacks.base import Attack
from gmlaas_attacker.attacks.synthetic import ANCHORS, PAIRS_PER_NODE
from gmlaas_shared.backbones import Network, Spec
from gmlaas_shared.card import Card
from gmlaas_shared.query import Answer

IGNORED = -100  # the label that torch's cross-entropy skips


class Learner(Attack, frozen=True):
    """Trains a surrogate of a chosen architecture with Adam."""

    tasks = ("node", "link", "graph")

    arch: str = "gcn"
    hidden: PositiveInt = 64
    lr: PositiveFloat = 1e-3
    # The paper sweeps this coefficient without defining it. Here it rewards the surrogate's entropy.
    entropy: NonNegativeFloat = 0.0

    def surrogate(self, card: Card, dropout: float = 0.0) -> Network:
        spec = Spec(
            task=card.task, arch=self.arch, features=card.features, classes=card.classes, hidden=self.hidden
        )
        return Network(spec, dropout)

    def errors(self, logits: Tensor, target: Tensor) -> Tensor:
        """The loss of each row."""
        return row_losses(logits, target)

    def loss(self, logits: Tensor, row_losses: Tensor) -> Tensor:
        if not self.entropy:
            return row_losses.mean()
        log_probs = logits.log_softmax(1)
        return (row_losses + self.entropy * (log_probs.exp() * log_probs).sum(1)).mean()


class Synthesizer(Learner, frozen=True):
    """Asks about one small synthetic graph at a time, of `nodes / alpha` nodes.

    A link model is asked about a few pairs for each of them, and a graph model about that many whole graphs.
    """

    nodes: int = Field(default=250, ge=2)  # in a generated graph
    alpha: float = Field(default=20, ge=1)  # the budget ratio: one node in alpha is asked
    # The deviation and mean of the features, as shares of the card's largest magnitude.
    scale: PositiveFloat = 0.4
    offset: float = 0.0

    def surrogate(self, card: Card, dropout: float = 0.0) -> Network:
        model = super().surrogate(card, dropout)
        if card.task == "link":  # a pair tells too little to unlearn a random first layer of the usual size
            for weight in model.get_submodule("encoder.convs.0").parameters():
                weight.detach().mul_(0.1)
        return model

    def query_rows(self, card: Card) -> int:
        """Rows per query, such that even a complete graph fits the server's limits."""
        anchors, rows_per_node = (ANCHORS, PAIRS_PER_NODE) if card.task == "link" else (0, 1)
        limits, size = card.limits, int(self.nodes / self.alpha) + anchors
        size = min(size, limits.max_rows + anchors, limits.max_nodes, int(limits.max_edges**0.5))
        per_node = 4 * card.features + 16 * rows_per_node * bool(anchors)
        while size > 1 and size * (per_node + 16 * size) + 1024 > limits.max_body_bytes:
            size -= 1
        return max(size - anchors, 1) * rows_per_node

    def sizes(self, card: Card, budget: int) -> Iterator[int]:
        """Rows per query, adding up to the budget."""
        size = self.query_rows(card)
        return (min(size, budget - spent) for spent in range(0, budget, size))

    def to_features(self, raw: Tensor, card: Card) -> Tensor:
        magnitude = max(map(abs, card.feature_range)) or 1.0
        return raw * (self.scale * magnitude) + self.offset * magnitude


def target_of(answer: Answer) -> Tensor:
    """What cross-entropy is taken against: probabilities when the server gives them, else labels.

    A row that the server did not answer has no loss.
    """
    target = torch.tensor(answer.labels if answer.probs is None else answer.probs)
    target[torch.tensor(~answered_rows(answer))] = IGNORED if answer.probs is None else 0
    return target


def probs_of(answer: Answer, classes: int) -> Tensor:
    """The server's probabilities, else its labels one-hot. A row that it did not answer is all zeros."""
    if answer.probs is not None:
        return target_of(answer)
    return (
        F.one_hot(torch.tensor(answer.labels), classes).float() * torch.tensor(answered_rows(answer))[:, None]
    )


def row_losses(logits: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(logits, target, reduction="none")


def row_kl(logits: Tensor, other: Tensor) -> Tensor:
    """KL(softmax(logits) || softmax(other)) for each row."""
    return F.kl_div(other.log_softmax(1), logits.log_softmax(1), reduction="none", log_target=True).sum(1)


class Descent:
    """Adam on one set of weights, untouched by losses that merely pass through them."""

    def __init__(self, weights: Iterable[nn.Parameter], lr: float, decay: float = 0.0) -> None:
        self._weights, self._rates = list(weights), [lr]
        self._adam = torch.optim.AdamW(self._weights.copy(), lr=lr, weight_decay=decay, fused=True)

    def add(self, weights: Iterable[nn.Parameter], lr: float) -> None:
        """More weights, with a rate of their own and no decay."""
        added = list(weights)
        self._adam.add_param_group({"params": added, "lr": lr, "weight_decay": 0.0})
        self._weights += added
        self._rates.append(lr)

    def slow_to(self, share: float) -> None:
        for group, rate in zip(self._adam.param_groups, self._rates, strict=True):
            group["lr"] = share * rate

    def step(self, loss: Tensor) -> None:
        self.measure(loss)
        self.apply()

    def measure(self, loss: Tensor) -> None:
        gradients = torch.autograd.grad(loss, self._weights, retain_graph=True, allow_unused=True)
        for weight, gradient in zip(self._weights, gradients, strict=True):
            weight.grad = None if gradient is None else gradient.contiguous()

    def apply(self) -> None:
        self._adam.step()
