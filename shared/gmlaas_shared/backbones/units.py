"""From the columns that a user has to the numbers that layers learn well from, and back."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class ColumnEmbedding(nn.Module):
    """A learned vector for each code of a coded column, summed with a linear map of the ordinary columns.

    `categories` has the number of codes of each column, or 0. A value that is no code counts as the nearest.
    """

    counts: Tensor
    coded: Tensor
    offsets: Tensor

    def __init__(self, categories: Sequence[int], width: int) -> None:
        super().__init__()
        counts = torch.tensor(categories)
        coded = counts.nonzero().flatten()
        self.register_buffer("counts", counts, persistent=False)
        self.register_buffer("coded", coded, persistent=False)
        self.register_buffer("offsets", (counts.cumsum(0) - counts)[coded], persistent=False)
        self.ordinary = nn.Linear(len(counts), width)
        # Small, so that a code that training never saw says next to nothing.
        self.vectors = nn.Parameter(0.1 * torch.randn(sum(categories), width))

    def forward(self, columns: Tensor) -> Tensor:
        h: Tensor = self.ordinary(columns * (self.counts == 0))
        if not len(self.coded):
            return h
        codes = columns.detach().index_select(1, self.coded).round().long().clamp(min=0)
        codes = codes.minimum(self.counts[self.coded] - 1)
        return h + F.embedding_bag(codes + self.offsets, self.vectors, mode="sum")


class OutputUnits(nn.Module):
    """Turns outputs of mean 0 and deviation 1 into a regression's own units."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(outputs))
        self.register_buffer("deviation", torch.ones(outputs))

    def forward(self, standard: Tensor) -> Tensor:
        return self.mean.addcmul(standard, self.deviation)

    def measure(self, values: Tensor) -> None:
        """From [rows, outputs], with NaN where one is missing."""
        mean = values.double().nanmean(0)
        deviation = (values - mean).square().nanmean(0).sqrt()
        self.mean.copy_(mean.nan_to_num())
        self.deviation.copy_(deviation.where(deviation > 0, 1.0))
