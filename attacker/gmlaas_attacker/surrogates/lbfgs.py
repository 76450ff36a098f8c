"""Training on all answers at once, for surrogates with few weights."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

DECAY = 0.02  # against the summed loss


def minimise(loss: Callable[[], Tensor], weights: list[Tensor], steps: int, history: int) -> None:
    """Move `weights` in place."""
    for weight in weights:
        weight.requires_grad_()
    optimiser = torch.optim.LBFGS(
        weights, max_iter=steps, history_size=history, line_search_fn="strong_wolfe"
    )

    def objective() -> Tensor:
        optimiser.zero_grad()
        value = loss()
        value.backward()
        return value

    optimiser.step(objective)


def fit_classifier(z: Tensor, answers: Tensor, hidden: int = 0) -> list[Tensor]:
    """The weights of logistic regression on the rows of `z`, or of two layers."""
    classes = answers.shape[1]
    if hidden:
        layers = [torch.randn(hidden, z.shape[1]) / z.shape[1] ** 0.5, torch.randn(classes, hidden) / hidden]
    else:
        layers = [torch.zeros(classes, z.shape[1])]

    def loss() -> Tensor:
        errors = F.cross_entropy(classify(z, layers), answers, reduction="sum")
        return errors + DECAY * (5 if hidden else 0.5) * sum(layer.square().sum() for layer in layers)

    minimise(loss, layers, steps=60 if hidden else 25, history=6)
    return [layer.detach() for layer in layers]


def classify(z: Tensor, layers: list[Tensor]) -> Tensor:
    h = F.linear(layers[0], z)  # with a row for each unit, the products are several times as fast
    return (layers[1] @ h.relu() if len(layers) > 1 else h).T
