"""Link prediction on a node dataset's graph."""

from dataclasses import replace

import torch
from torch import Tensor
from torch_geometric.utils import remove_self_loops, to_undirected

from gmlaas_shared.datasets.dataset import SPLIT_SEED, Dataset, random_split
from gmlaas_shared.errors import GmlaasError


def link_dataset(data: Dataset) -> Dataset:
    """Split the edges 85/5/10, each beside one non-edge. Only training edges stay in the graph."""
    nodes = len(data.x)
    both = to_undirected(remove_self_loops(data.edge_index)[0], num_nodes=nodes)
    edges = both[:, both[0] < both[1]]
    count = edges.shape[1]
    train, val, test = random_split(count, 0.85, 0.05)
    return replace(
        data,
        classes=2,
        edge_index=to_undirected(edges[:, train], num_nodes=nodes),
        pairs=torch.cat([edges, _non_edges(edges, nodes)], dim=1),
        y=torch.tensor([1, 0]).repeat_interleave(count),
        train=torch.cat([train, train + count]),
        val=torch.cat([val, val + count]),
        test=torch.cat([test, test + count]),
    )


def with_fresh_negatives(data: Dataset) -> Dataset:
    """Redraw the training non-edges, which a model would otherwise learn by heart. Other tasks have none."""
    if data.pairs is None:
        return data
    rows, pairs = data.train[data.y[data.train] == 0], data.pairs.clone()
    pairs[:, rows] = torch.randint(len(data.x), (2, len(rows)), device=pairs.device)
    return replace(data, pairs=pairs)


def _non_edges(edges: Tensor, nodes: int) -> Tensor:
    generator, count = torch.Generator().manual_seed(SPLIT_SEED), edges.shape[1]
    low, high = torch.randint(nodes, (2, 4 * count), generator=generator).sort(0).values
    codes = (low * nodes + high)[low != high].unique()
    codes = codes[~torch.isin(codes, edges[0] * nodes + edges[1])]
    if len(codes) < count:
        raise GmlaasError("the graph is too dense for link prediction: it has too few non-edges")
    codes = codes[torch.randperm(len(codes), generator=generator)[:count]]
    return torch.stack([codes // nodes, codes % nodes])
