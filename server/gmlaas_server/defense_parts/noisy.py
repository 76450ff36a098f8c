"""A network with random noise inside, drawn afresh in training and keyed by the item in service."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

from gmlaas_server.defenses.base import Context
from gmlaas_server.inference.predictor import Predictor
from gmlaas_shared.backbones import Network, Tap
from gmlaas_shared.datasets import Dataset
from gmlaas_shared.graphs.tensors import query_of
from gmlaas_shared.models.imported.network import require_layers
from gmlaas_shared.query import Query

DRAWS = 4


class NoisyNetwork(nn.Module):
    def __init__(self, network: Network) -> None:
        super().__init__()
        require_layers(network)
        self.network = network

    def tap(self, query: Query, draw: Callable[[], Tensor]) -> Tap | None:
        """What to do to this query's layers. `draw` gives DRAWS normal numbers per node."""
        raise NotImplementedError

    def forward(self, **inputs: Tensor) -> Tensor:
        tap = self.tap(query_of(**inputs), lambda: per_node(fresh_draws(inputs), inputs))
        return self.network.forward(**inputs, tap=tap)


class NoisyPredictor(Predictor):
    def __init__(self, model: NoisyNetwork, data: Dataset) -> None:
        super().__init__(model.network, data)
        self._model = model.eval()

    def tap(self, query: Query, inputs: dict[str, Tensor]) -> Tap | None:
        def draw() -> Tensor:
            uniform = Context(0, self.secret).draws(replace(query, pairs=None, targets=None))
            return per_node(torch.special.ndtri(torch.from_numpy(uniform).clamp(min=1e-9)).to(x), inputs)

        x = inputs["x"]
        return self._model.tap(query, draw)


def fresh_draws(inputs: dict[str, Tensor]) -> Tensor:
    """For each graph of a graph query, else for each node."""
    x = inputs["x"]
    return torch.randn(int(inputs["batch"][-1]) + 1 if "batch" in inputs else len(x), DRAWS, device=x.device)


def per_node(draws: Tensor, inputs: dict[str, Tensor]) -> Tensor:
    return draws[inputs["batch"]] if "batch" in inputs else draws
