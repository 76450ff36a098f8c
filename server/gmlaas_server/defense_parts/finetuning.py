"""Training copies of a victim, and keeping several networks in one state."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from gmlaas_server.defenses.base import State
from gmlaas_server.inference.predictor import Predictor
from gmlaas_server.offline.training import batches, fit, measure
from gmlaas_shared.backbones import Network
from gmlaas_shared.datasets import Batch, Dataset
from gmlaas_shared.models.imported.network import ImportedNetwork
from gmlaas_shared.outputs import output_kind

DROPOUT = 0.5


def copy_of(victim: Predictor, weights: State | None = None) -> Network:
    """A network of the victim's architecture, with its weights unless others are given."""
    network = victim.network.twin(DROPOUT).to(victim.device)
    if weights is not None:
        network.load_state_dict(weights)
    return network.eval()


def proxy_of(victim: Predictor, weights: State | None = None) -> Network:
    """A new network of the victim's architecture. For an imported victim it is a GCN, since a factory may
    return trained weights, or none until it has seen data.
    """
    spec = victim.network.spec
    if isinstance(victim.network, ImportedNetwork):
        spec = spec.model_copy(update={"arch": "gcn"})
    network = Network(spec).to(victim.device)
    if weights is not None:
        network.load_state_dict(weights)
    return network


def finetune(
    model: nn.Module,
    data: Dataset,
    steps: int,
    lr: float,
    loss: Callable[[Batch], Tensor],
    score: Callable[[], float] | None = None,
) -> None:
    """Descend `loss` for whole epochs of at least `steps` batches, and keep the epoch of the best `score`.

    The score is by default validation accuracy.
    """
    val, kind = data.select(data.val), output_kind(data)
    norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm1d)]

    def steady_loss(_: Any, batch: Batch) -> Tensor:
        for norm in norms:  # outliers must not move the statistics
            norm.eval()
        return loss(batch)

    def reached(_: Any) -> tuple[float]:
        return (score() if score else measure(model, val, kind)[0],)

    epochs = math.ceil(steps / sum(1 for _ in batches(data)))
    fit(model, data, epochs, loss=steady_loss, score=reached, lr=lr)


def prefixed(prefix: str, state: Mapping[str, Tensor]) -> State:
    return {f"{prefix}.{name}": tensor for name, tensor in state.items()}


def part(prefix: str, state: State) -> State:
    return {name.removeprefix(f"{prefix}."): t for name, t in state.items() if name.startswith(f"{prefix}.")}
