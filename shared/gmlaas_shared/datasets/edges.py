"""Merging repeated edges and adding reverse ones, with the fields that they carry."""

import numpy as np
import torch

from gmlaas_shared.graphs.groups import Ints
from gmlaas_shared.graphs.tensors import Graph


def merge_repeats(graph: Graph) -> Graph:
    """Sorted by source and then target. Repeats become one edge, whose weight is the sum of theirs.

    Edges between the same nodes are no repeats if their types or features differ.
    """
    codes = _codes(graph)
    if (codes[1:] > codes[:-1]).all():
        return graph
    if not (fields := graph.edge_fields()):
        return _of_codes(graph, codes)
    order = codes.argsort(kind="stable")
    if np.diff(codes[order]).all():
        return graph.keep_edges(order)
    weights = fields.pop("edge_weight", None)
    keys = np.column_stack([graph.edge_index.T, *fields.values()])
    _, firsts, merged = np.unique(keys, axis=0, return_index=True, return_inverse=True)
    graph = graph.keep_edges(firsts)
    if weights is None:
        return graph
    sums = weights.new_zeros(len(firsts)).index_add_(0, torch.from_numpy(merged.ravel()), weights)
    return graph.with_edges(graph.edge_index, **graph.edge_fields() | {"edge_weight": sums})


def add_reverses(graph: Graph) -> Graph:
    """Where no edge of its type leads back, a copy does. `graph` comes from `merge_repeats`; it stays sorted.

    A graph that lists every edge both ways is complete, as its types may name the two directions.
    """
    codes, reverses = _codes(graph), _codes(graph, reverse=True)
    # Unequal sums show most directed graphs without a sort.
    if codes.sum() == reverses.sum() and np.array_equal(np.sort(reverses), codes):
        return graph
    if not graph.edge_fields():
        return _of_codes(graph, np.concatenate([codes, reverses]))
    types = np.zeros_like(codes) if graph.edge_type is None else graph.edge_type.numpy()
    count = types.max() + 1
    lacking = np.flatnonzero(~np.isin(reverses * count + types, codes * count + types))
    both = np.concatenate([codes, reverses[lacking]])
    order = both.argsort(kind="stable")
    copies = graph.keep_edges(np.concatenate([np.arange(len(codes)), lacking])[order])
    return copies.with_edges(_ends(both[order], graph.node_count), **copies.edge_fields())


def _codes(graph: Graph, *, reverse: bool = False) -> Ints:
    """One number for each edge's two ends. numpy sorts them several times as fast as torch."""
    source, target = graph.edge_index.numpy()[:: -1 if reverse else 1]
    return np.asarray(source * graph.node_count + target)


def _of_codes(graph: Graph, codes: Ints) -> Graph:
    codes = np.sort(codes)
    differs = codes[1:] != codes[:-1]
    is_new = np.append(True, differs)
    return graph.with_edges(_ends(codes[is_new], graph.node_count))


def _ends(codes: Ints, nodes: int) -> torch.Tensor:
    ends = np.empty((2, len(codes)), np.int64)
    np.floor_divide(codes, nodes, out=ends[0])
    np.subtract(codes, ends[0] * nodes, out=ends[1])
    return torch.from_numpy(ends)
