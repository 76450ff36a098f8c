"""Coded columns and edge fields: which they are, and valid values for them from the card alone."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gmlaas_shared.card import Card
from gmlaas_shared.graphs.tensors import Graph

UNEVEN = 1.5  # the deviation of the logarithms of a graph's code frequencies
MIXES = 64  # of code frequencies, which the graphs share so that a column of many codes takes little memory


def coded(categories: tuple[int, ...], columns: int) -> Tensor:
    """A mask of the columns that hold codes."""
    return torch.tensor(categories or (0,) * columns) > 0


def with_random_codes(values: Tensor, categories: tuple[int, ...], owners: Tensor) -> Tensor:
    """Draw the coded columns in place. Each graph, named by `owners`, favours codes of its own."""
    for column, count in enumerate(categories):
        if count:
            odds = UNEVEN * torch.randn(MIXES, count) - torch.arange(1, count + 1).log()
            bounds = odds.softmax(1).flatten().double().cumsum(0)  # mix `m` runs from `m` to `m + 1`
            mixes = owners % MIXES
            places = torch.searchsorted(bounds, mixes + torch.rand(len(owners), dtype=torch.double))
            values[:, column] = (places - mixes * count).clamp(0, count - 1)
    return values


def random_edge_fields(card: Card, owners: Tensor) -> dict[str, Tensor]:
    """The fields that the model takes, for edges of the graphs `owners`."""
    fields, edges, cap = {}, len(owners), card.limits.max_magnitude
    if card.edge_features:
        low, high = card.edge_range or (0, 1)
        values = (low + (high - low) * torch.rand(edges, card.edge_features)).clamp(-cap, cap)
        fields["edge_attr"] = with_random_codes(values, card.edge_categories, owners)
    if card.edge_weights:  # the card gives no range, so they lie around the weight of a plain edge
        fields["edge_weight"] = torch.randn(edges).exp().clamp(max=cap)
    if card.edge_types:
        fields["edge_type"] = torch.randint(card.edge_types, [edges])
    return fields


def mirrored(graph: Graph) -> Graph:
    """With the same fields on both directions of an edge."""
    low, high = graph.edge_index.sort(0).values
    _, pair = (low * graph.node_count + high).unique(return_inverse=True)
    edges = torch.arange(graph.edge_count)
    first = torch.empty_like(edges).scatter_reduce_(0, pair, edges, "amin", include_self=False)[pair]
    fields: dict[str, Any] = {name: field[first] for name, field in graph.edge_fields().items()}
    return replace(graph, **fields)
