"""GINE."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gmlaas_shared.backbones.base import Norm, rectify
from gmlaas_shared.backbones.stacks import Stack
from gmlaas_shared.backbones.units import ColumnEmbedding

MIN_WIDTH = 32  # of messages, even where the only layer's output is narrower


class Edges(NamedTuple):
    source: Tensor
    target: Tensor
    columns: Tensor | None  # the features, and then the type
    weight: Tensor | None


class GINELayer(nn.Module):
    def __init__(self, inputs: int, width: int, outputs: int, edge_categories: list[int]) -> None:
        super().__init__()
        self.project = nn.Linear(inputs, width)
        self.edge_embedding = ColumnEmbedding(edge_categories, width) if edge_categories else None
        self.first = nn.Sequential(nn.Linear(width, width, bias=False), Norm(width))
        self.second = nn.Linear(width, outputs)

    def forward(self, x: Tensor, edges: Edges | None) -> Any:
        h = self.project(x)
        if edges is not None:
            messages = h.index_select(0, edges.source)
            if self.edge_embedding is not None:
                messages = messages + self.edge_embedding(edges.columns)
            messages = messages.relu() if edges.weight is None else messages.relu() * edges.weight[:, None]
            h = h.index_add(0, edges.target, messages)
        return self.second(rectify(self.first(h)))


class GINE(Stack):
    """GINE (Hu et al. 2020, arXiv 1905.12265): `h'_i = MLP(h_i + sum_j w_ji ReLU(h_j + E(e_ji)))`.

    Each layer embeds an edge's features and type with its own `E`, and `w` is the edge's weight, or 1.
    Difference: each layer first projects its input, so that wide features are not copied for each edge.
    """

    edge_inputs = ("edge_attr", "edge_weight", "edge_type")

    def conv(self, inputs: int, outputs: int, last: bool) -> Any:
        categories = list(self.schema.edge_categories or [0] * self.schema.edge_features)
        if self.schema.edge_types:
            categories.append(self.schema.edge_types)
        return GINELayer(inputs, max(MIN_WIDTH, *self.widths), outputs, categories)

    def prepare(self, edge_index: Tensor, nodes: int, **fields: Tensor) -> Any:
        columns = [fields[name].float() for name in ("edge_attr", "edge_type") if name in fields]
        joined = torch.column_stack(columns) if columns else None
        return Edges(edge_index[0], edge_index[1], joined, fields.get("edge_weight"))

    def isolated(self, conv: Any, x: Tensor) -> Any:
        return conv(x, None)
