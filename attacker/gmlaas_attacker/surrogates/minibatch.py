"""Training in minibatches, for attacks that refit on every answer so far."""

from collections.abc import Callable

import torch
from torch import Tensor

WARM_UP = 5  # steps


def refit(
    optimiser: torch.optim.Optimizer,
    loss_of: Callable[[Tensor], Tensor],
    order: Tensor,
    lr: float,
    warm_up: int = WARM_UP,
) -> None:
    """Take a step on each minibatch in `order`, which `batches` gives."""
    for rows, rate in zip(order, falling_rates(len(order), lr, warm_up), strict=True):
        for group in optimiser.param_groups:
            group["lr"] = rate
        loss_of(rows).backward()
        optimiser.step()
        optimiser.zero_grad()


def falling_rates(steps: int, lr: float = 1.0, warm_up: int = WARM_UP) -> list[float]:
    """The rate starts and ends near zero, so no round undoes the last, and each ends settled."""
    return [lr * min(1, (step + 1) / warm_up) * (1 - step / steps) for step in range(steps)]


def batches(count: int, size: int, steps: int) -> Tensor:
    """Indices `[steps, size]` that pass over `count` items in random orders."""
    size = min(size, count)
    order = torch.cat([torch.randperm(count) for _ in range(steps * size // count + 1)])
    return order[: steps * size].view(steps, size)
