"""The rules that hold whatever the file format: for edges, features and the split."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from gmlaas_shared.card import Limits
from gmlaas_shared.datasets.dataset import Dataset, is_labelled, random_split
from gmlaas_shared.datasets.edges import add_reverses, merge_repeats
from gmlaas_shared.datasets.files.labels import Labels
from gmlaas_shared.datasets.files.options import DatasetOptions, note
from gmlaas_shared.datasets.files.splits import split_of
from gmlaas_shared.datasets.wholegraphs import degree_features, fold_split
from gmlaas_shared.graphs.tensors import Graph

LARGEST = Limits.model_fields["max_magnitude"].default


def weightless(weights: NDArray[Any], name: str, path: Path, options: DatasetOptions) -> NDArray[np.bool_]:
    """Which of the listed edges are none: as in an adjacency matrix, a weight of 0 joins nothing."""
    zero: NDArray[np.bool_] = weights == 0
    if zero.all():  # a column that was never filled in
        return np.zeros_like(zero)
    if zero.any():
        hint = options.hint(f'ignore = ["{name}"]')
        note(f"{path}: left out {zero.sum():,} edges whose {name!r} is 0; to keep them, {hint}")
    return zero


def say_something(weights: Tensor) -> bool:
    """Weights that are all 1, or all 0, do not."""
    return bool(((weights != 0) & (weights != 1)).any())


def with_weights(graph: Graph, weights: Tensor, name: str, path: Path, options: DatasetOptions) -> Graph:
    """Without the edges of weight 0."""
    zero = weightless(weights.numpy(), name, path, options)
    if (weights < 0).any():
        note(f"{path}: {name!r} not read, as a weight is negative; to use it, make it an edge feature")
    elif say_something(weights):
        graph = replace(graph, edge_weight=weights)
    return graph.keep_edges(np.flatnonzero(~zero)) if zero.any() else graph


def tidy_edges(graph: Graph, path: Path, options: DatasetOptions) -> Graph:
    """Each edge once in each direction, or as listed if the graph is said to be directed."""
    listed = merge_repeats(graph)
    if not listed.edge_count:
        note(f"{path}: there are no edges")
    if graph.edge_weight is not None and (repeats := graph.edge_count - listed.edge_count):
        note(f"{path}: {repeats:,} edges are listed again, so their weights were added up")
    if options.directed:
        return listed
    both = add_reverses(listed)
    if options.directed is None and (added := both.edge_count - listed.edge_count):
        hint = options.hint("directed = true")
        note(f"{path}: added the reverse of {added:,} edges; if the graph is directed, {hint}")
    return both


def assemble(
    name: str,
    graph: Graph,
    labels: Labels,
    *,
    path: Path,
    options: DatasetOptions,
    parts: Tensor | None = None,
    ids: tuple[str, ...] = (),
) -> Dataset:
    """A node dataset, or with `batch` a graph dataset, whose nodes may come in any order."""
    x, batch = graph.x, graph.batch
    if not x.shape[1]:
        if options.features != []:
            note(f"{path}: there are no features, so each node gets its degree, one-hot")
        graph = replace(graph, x=degree_features(graph.edge_index, len(x)))
    elif (largest := max(map(abs, map(float, x.aminmax())))) > LARGEST:
        note(f"{path}: scale the features: one is {largest:g}, and servers refuse any past {LARGEST:g}")
    if batch is not None and (batch.diff() < 0).any():
        graph = graph.subgraph(batch.argsort(stable=True))
        source, target = graph.edge_index
        order = (source * len(x) + target).argsort(stable=True)  # sorted again, by the new ids
        graph = graph.keep_edges(order)
    labelled = is_labelled(labels.y)
    if parts is not None:
        train, val, test = split_of(parts, labelled, str(path))
    elif batch is not None:
        train, val, test = fold_split(labels.y, 0)
    else:
        rows = labelled.nonzero().flatten()
        train, val, test = (rows[part] for part in random_split(len(rows), 0.1, 0.1))
    return Dataset(name, labels.outputs, graph, labels.y, train, val, test, labels.names, ids, labels.kind)
