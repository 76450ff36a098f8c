"""Shortcuts for a network that is only served. They change its results by rounding alone."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import fuse_linear_bn_eval

from gmlaas_shared.backbones.adjacency import weighted_sums

WIDE = 256  # features, below which finding the zeros costs more than it saves
SPARSE = 0.05  # likewise above this share of non-zeros


def lay_out_for_serving(network: nn.Module) -> None:
    """Fold batch norms into the layers before them, and store wide weights by column, for `project`.

    The network can no longer be trained or saved.
    """
    for layer in list(network.modules()):
        for name, child in layer.named_children():
            match list(child) if isinstance(child, nn.Sequential) else None:
                case [nn.Linear() as linear, nn.BatchNorm1d() as norm]:
                    setattr(layer, name, fuse_linear_bn_eval(linear, norm))
    for name, weight in network.named_parameters():
        if name.startswith("encoder.convs.0.lin") and weight.is_cpu and weight.shape[-1] >= WIDE:
            weight.data = weight.data.t().contiguous().t()


def project(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `F.linear`. Laid out for serving, it skips the zeros of sparse features such as bags of words."""
    if not weight.is_contiguous() and torch.is_inference_mode_enabled() and x.is_cpu:
        values = x.numpy().ravel()
        present = values != 0
        if np.count_nonzero(present) <= SPARSE * len(values):
            at, width = present.nonzero()[0], x.shape[1]
            starts = at.searchsorted(np.arange(0, len(values), width))
            columns, offsets, factors = map(torch.from_numpy, (at % width, starts, values[at]))
            h = weighted_sums(weight.detach().T, columns, offsets, factors)
            return h if bias is None else h.add_(bias)
    return F.linear(x, weight, bias)
