"""A first layer's product, which skips the zeros of sparse features such as bags of words."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.nn import Linear

WIDE = 256  # features, below which finding the zeros costs more than it saves
SPARSE = 0.05  # likewise above this share of non-zeros


def lay_out_for_serving(network: nn.Module) -> None:
    """Store a CPU network's wide weights by column, so that `project` can pick a feature's at once."""
    for layer in network.modules():
        if isinstance(layer, Linear) and layer.weight.is_cpu and layer.in_channels >= WIDE:
            layer.weight.data = layer.weight.data.T.contiguous().T


def project(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `F.linear`."""
    if not weight.is_contiguous() and torch.is_inference_mode_enabled() and x.is_cpu:
        values = x.numpy().ravel()
        present = values != 0
        if np.count_nonzero(present) <= SPARSE * len(values):
            at, width = present.nonzero()[0], x.shape[1]
            starts = at.searchsorted(np.arange(0, len(values), width))
            columns, offsets, factors = map(torch.from_numpy, (at % width, starts, values[at]))
            h = F.embedding_bag(columns, weight.detach().T, offsets, mode="sum", per_sample_weights=factors)
            return h if bias is None else h.add_(bias)
    return F.linear(x, weight, bias)
