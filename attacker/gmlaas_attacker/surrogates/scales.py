"""The centre and the scale of each feature."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from gmlaas_attacker.queries.columns import coded
from gmlaas_shared.backbones import Network
from gmlaas_shared.backbones.units import ColumnEmbedding
from gmlaas_shared.card import Card
from gmlaas_shared.graphs.tensors import Graph

FLOOR = 0.3  # of a column's largest deviation from its mean


class FeatureScales(NamedTuple):
    centre: Tensor
    scale: Tensor

    @staticmethod
    def of(x: Tensor) -> "FeatureScales":
        """A rare feature's deviation is tiny, and dividing by it would let that feature drown the rest."""
        centre = x.mean(0)
        scale = torch.maximum(x.std(0, correction=0), FLOOR * (x - centre).abs().amax(0))
        scale = scale.where(scale > 1e-6 * centre.abs(), centre.abs().clamp(min=1))  # a constant column
        return FeatureScales(centre, scale)

    def standard(self, x: Tensor) -> Tensor:
        return (x - self.centre) / self.scale

    def folded(self, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        """A layer on standard features, as one on raw features."""
        weight = weight / self.scale
        return weight, bias - weight @ self.centre


class InputScales:
    """Of a graph's node features and edge features. Coded columns are left as they are."""

    def __init__(self, card: Card, sample: Graph) -> None:
        self._nodes = _of_ordinary(sample.x, card.categories)
        self._edges = None
        if sample.edge_attr is not None and sample.edge_count:
            self._edges = _of_ordinary(sample.edge_attr, card.edge_categories)

    def standard(self, graph: Graph) -> Graph:
        if self._edges and graph.edge_attr is not None:
            graph = replace(graph, edge_attr=self._edges.standard(graph.edge_attr))
        return replace(graph, x=self._nodes.standard(graph.x))

    def folded(self, network: Network) -> Network:
        """Change an `embedded` network that learned from standard graphs, so that it takes raw ones."""
        for module in network.modules():
            scales = self._nodes if module is network.embedding else self._edges
            if isinstance(module, ColumnEmbedding) and scales:
                # An edge's type comes after its features.
                weight, bias = module.ordinary.weight.data[:, : len(scales.scale)], module.ordinary.bias.data
                weight[:], bias[:] = scales.folded(weight, bias)
        return network


def _of_ordinary(values: Tensor, categories: tuple[int, ...]) -> FeatureScales:
    codes, (centre, scale) = coded(categories, values.shape[1]), FeatureScales.of(values)
    return FeatureScales(centre.masked_fill(codes, 0), scale.masked_fill(codes, 1))
