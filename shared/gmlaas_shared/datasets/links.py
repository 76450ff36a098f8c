"""Link prediction on a node dataset's graph."""

from dataclasses import replace

import torch
from torch import Tensor

from gmlaas_shared.datasets.dataset import SPLIT_SEED, Dataset, distinct_edges, random_split
from gmlaas_shared.datasets.edges import add_reverses, merge_repeats
from gmlaas_shared.errors import BadData
from gmlaas_shared.graphs.tensors import Graph


def links_of(data: Dataset) -> Tensor:
    """Every pair of different nodes that an edge joins, held out or not: sorted, the lower node first."""
    if data.pairs is not None:
        return data.pairs[:, data.y == 1]
    both = distinct_edges(data.edge_index, len(data.x))
    return both[:, both[0] < both[1]]


def link_dataset(data: Dataset, split: list[Tensor] | None = None, links: Tensor | None = None) -> Dataset:
    """Split `links`, by default its own 85/5/10, each beside one non-edge. Only training edges stay."""
    nodes, edges = len(data.x), links_of(data) if links is None else links
    count = edges.shape[1]
    train, val, test = split or random_split(count, 0.85, 0.05)
    pairs = torch.cat([edges, _non_edges(edges, nodes)], dim=1)
    return replace(
        data,
        kind="classes",
        classes=2,
        class_names=(),
        graph=replace(_only_links(data.graph, edges[:, train]), pairs=pairs),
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
    return data.with_fields(pairs=pairs)


def _only_links(graph: Graph, links: Tensor) -> Graph:
    """With the edges that join these pairs, in both directions and with their fields."""
    (low, high), nodes = graph.edge_index.sort(0).values, graph.node_count
    kept = torch.isin(low * nodes + high, links[0] * nodes + links[1])
    return add_reverses(merge_repeats(graph.keep_edges(kept)))


def _non_edges(edges: Tensor, nodes: int) -> Tensor:
    generator, count = torch.Generator().manual_seed(SPLIT_SEED), edges.shape[1]
    low, high = torch.randint(nodes, (2, 4 * count), generator=generator).sort(0).values
    codes = (low * nodes + high)[low != high].unique()
    codes = codes[~torch.isin(codes, edges[0] * nodes + edges[1])]
    if len(codes) < count:
        raise BadData("the graph is too dense for link prediction: it has too few non-edges")
    codes = codes[torch.randperm(len(codes), generator=generator)[:count]]
    return torch.stack([codes // nodes, codes % nodes])
