"""The victims as a PyG user would write them."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch_geometric.nn import GCNConv, GINConv, global_add_pool


class GCN(nn.Module):
    def __init__(self, features: int, outputs: int, hidden: int = 64) -> None:
        super().__init__()
        self.first, self.second = GCNConv(features, hidden), GCNConv(hidden, outputs)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        h: Tensor = self.second(self.first(x, edge_index).relu(), edge_index)
        return h


class LinkGCN(GCN):
    """Returns embeddings. A pair is linked if their dot product and `bias` add up to more than 0."""

    def __init__(self, features: int, hidden: int = 64) -> None:
        super().__init__(features, hidden, hidden)
        self.bias = nn.Parameter(torch.zeros(1))

    def encode(self, x: Tensor, edge_index: Tensor) -> Tensor:
        return self.forward(x, edge_index)

    def decode(self, h: Tensor, pairs: Tensor) -> Tensor:
        return (h[pairs[0]] * h[pairs[1]]).sum(1) + self.bias


class GIN(nn.Module):
    def __init__(self, features: int, classes: int, hidden: int = 32, layers: int = 3) -> None:
        super().__init__()
        self.convs = nn.ModuleList(
            GINConv(nn.Sequential(*_dense(inputs, outputs), *_dense(outputs, outputs)))
            for inputs, outputs in pairwise([features, *[hidden] * layers])
        )
        self.head = nn.Sequential(nn.Linear(layers * hidden, hidden), nn.ReLU(), nn.Linear(hidden, classes))

    def forward(self, x: Tensor, edge_index: Tensor, batch: Tensor) -> Tensor:
        layers = []
        for conv in self.convs:
            layers.append(x := conv(x, edge_index))
        logits: Tensor = self.head(global_add_pool(torch.cat(layers, dim=1), batch) / 32)
        return logits


def _dense(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.Linear(inputs, outputs, bias=False), nn.BatchNorm1d(outputs), nn.ReLU()]


BY_TASK: dict[str, type[nn.Module]] = {"node": GCN, "link": LinkGCN, "graph": GIN}
