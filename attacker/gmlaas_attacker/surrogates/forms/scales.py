"""The centre and the scale of each feature."""

from typing import NamedTuple

import torch
from torch import Tensor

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
