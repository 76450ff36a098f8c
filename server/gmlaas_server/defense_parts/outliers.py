"""The defender's stand-in for an attacker's queries."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from gmlaas_shared.datasets import Dataset
from gmlaas_shared.graphs.tensors import Graph

GRAPHS = 32  # in a batch
NODES = 8  # the typical size of a component, where the data has no graphs of its own


def draw_outliers(data: Dataset, pool: Graph | None) -> Graph:
    """Graphs from `pool` or, without one, generated, with the rows that this task answers."""
    graphs = _generate(data) if pool is None else pool.take(torch.randint(pool.rows, (GRAPHS,)))
    if data.task == "link":
        pairs = torch.randint(len(graphs.x), (2, len(graphs.x))).to(graphs.owners)
        return replace(graphs, batch=None, pairs=pairs)
    return graphs if data.task == "graph" else replace(graphs, batch=None)


def _generate(data: Dataset) -> Graph:
    """Random graphs, each with its own size, density, and kind and scale of features."""
    typical = NODES if data.batch is None else len(data.x) / len(data.y)
    batch = torch.repeat_interleave(_spread(1, 4 * typical).long())
    sizes, nodes, width = batch.bincount(), len(batch), data.x.shape[1]

    degrees = _spread(0.5, 10) * (torch.rand(GRAPHS) < 0.7)
    source = torch.repeat_interleave(torch.poisson(degrees[batch] / 2).long())
    starts, owners = sizes.cumsum(0) - sizes, batch[source]
    target = starts[owners] + (torch.rand(len(source)) * sizes[owners]).long()
    edges = torch.stack([source, target])[:, source != target]

    low, high = data.feature_range
    uniform = torch.rand(nodes, width)
    offsets = torch.randn(GRAPHS).mul(0.3) * (torch.rand(GRAPHS) < 0.5)
    gaussian = torch.randn(nodes, width) * _spread(0.01, 3)[batch, None] + offsets[batch, None]
    faint = uniform * _spread(0.03, 1)[batch, None]
    binary = (uniform < _spread(min(0.5, 1 / width), 0.5)[batch, None]).float()
    kinds = torch.stack([gaussian, gaussian.tanh(), faint, binary])
    x = low + (high - low) * kinds[torch.randint(len(kinds), (GRAPHS,))[batch], torch.arange(nodes)]
    return Graph(x, torch.cat([edges, edges.flip(0)], dim=1), batch=batch).to(data.x.device)


def _spread(low: float, high: float) -> Tensor:
    """One log-uniform number per graph."""
    return torch.empty(GRAPHS).uniform_(math.log(low), math.log(high)).exp()
