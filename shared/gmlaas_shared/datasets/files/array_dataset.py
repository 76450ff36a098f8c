"""A dataset from arrays that have PyG's names, or those of gnn-benchmark, whatever file they come from."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import polars as pl
import torch
from torch import Tensor

from gmlaas_shared.card import Task
from gmlaas_shared.datasets.dataset import UNLABELLED, Dataset
from gmlaas_shared.datasets.files.arrays import Arrays
from gmlaas_shared.datasets.files.assembly import assemble, tidy_edges, with_weights
from gmlaas_shared.datasets.files.codes import MOST_CODES, count_codes, is_molecules
from gmlaas_shared.datasets.files.giveaways import refuse_label_copies
from gmlaas_shared.datasets.files.labels import Labels, missing_among, unlabelled
from gmlaas_shared.datasets.files.options import DatasetOptions, note
from gmlaas_shared.datasets.files.splits import NO_PART
from gmlaas_shared.datasets.files.table import first
from gmlaas_shared.datasets.files.targets import from_column, from_matrix
from gmlaas_shared.errors import BadData
from gmlaas_shared.graphs.tensors import Graph

FEATURES = ("x", "features", "node_features", "node_feat", "attr_matrix")
EDGE_FEATURES = ("edge_attr", "edge_feat")
LABELS = ("y", "labels", "label", "node_labels")
PARTS = (("train",), ("val", "valid"), ("test",))


def from_arrays(
    name: str, arrays: Arrays, options: DatasetOptions, task: Task | None, *, coded: bool | None = None
) -> Dataset:
    """`coded`: whether features that are stored as integers are codes, where the format settles that."""
    path, graph = arrays.path, _graph(arrays, options, task)
    labels = _labels(arrays, graph.rows, options)
    parts, ids = _parts(arrays, graph.rows), _ids(arrays, graph.rows)
    if unread := [key for key in arrays.unread if key not in options.ignore]:
        note(f"{path}: {', '.join(map(repr, unread))} not read")
    if task != "link":
        refuse_label_copies(graph.x, labels.y, graph.batch, path, options)
    if coded is None:  # elsewhere they are usually counts, as of words
        coded = graph.batch is not None and (graph.edge_attr is not None or labels.kind != "classes")
    molecules = is_molecules(graph)

    def codes(values: Tensor | None, setting: str, keys: tuple[str, ...]) -> tuple[int, ...]:
        integers = molecules or bool(coded and arrays.integers.intersection(keys))
        return count_codes(values, setting, path, options, integers=integers)

    rules = options.model_copy(update={"directed": False}) if molecules and not options.directed else options
    data = assemble(
        name, tidy_edges(graph, path, rules), labels, path=path, options=options, parts=parts, ids=ids
    )
    return replace(
        data,
        categories=codes(graph.x, "categories", FEATURES),
        edge_categories=codes(graph.edge_attr, "edge_categories", EDGE_FEATURES),
    )


def _graph(arrays: Arrays, options: DatasetOptions, task: Task | None) -> Graph:
    """With its edges as listed."""
    x = _features(arrays)
    edges, weights = _edges(arrays, len(x))
    batch = _batch(arrays, edges, len(x)) if task in (None, "graph") else None

    def wanted(*names: str) -> str | None:
        key = arrays.key(*names)
        return None if key in options.ignore else key

    fields, count = {}, edges.shape[1]
    if key := wanted(*EDGE_FEATURES):
        with _left_out_if_faulty():
            fields["edge_attr"] = arrays.floats(key, count)
    if key := wanted("edge_type"):
        with _left_out_if_faulty():
            fields["edge_type"] = arrays.one_each(key, arrays.whole(key, MOST_CODES), count)
    graph = Graph(x, edges, batch=batch, **fields)
    if key := wanted("edge_weight", "edge_weights"):
        with _left_out_if_faulty():
            listed = arrays.one_each(key, arrays.floats(key), count)
            return with_weights(graph, listed, key, arrays.path, options)
    if weights is None or "adj_data" in options.ignore:
        return graph
    return with_weights(graph, weights, "adj_data", arrays.path, options)


@contextmanager
def _left_out_if_faulty() -> Iterator[None]:
    """As in tables: an edge field is taken for its name alone, and many models need none."""
    try:
        yield
    except BadData as error:
        note(f"left out {error}")


def _features(arrays: Arrays) -> Tensor:
    if key := arrays.key(*FEATURES):
        return arrays.floats(key)
    if (sparse := arrays.sparse("attr")) is not None:
        return arrays.finite("attr_data", sparse.astype(np.float32).toarray())
    if arrays.key("num_nodes"):
        return torch.empty(int(arrays.whole("num_nodes", 2**31).sum()), 0)
    raise BadData(f"{arrays.path} has no array 'x' of features; it has {', '.join(arrays.unread)}")


def _edges(arrays: Arrays, nodes: int) -> tuple[Tensor, Tensor | None]:
    """And their weights, if they come from a matrix."""
    if key := arrays.key("edge_index", "edges"):
        edges = arrays.whole(key, nodes)
        if edges.ndim != 2 or 2 not in edges.shape:
            raise arrays.error(key, f"its shape is {tuple(edges.shape)}, not (2, edges)")
        in_rows = len(edges) != 2 or (key, edges.shape[1]) == ("edges", 2)
        return edges.T.contiguous() if in_rows else edges, None
    if (adjacency := arrays.sparse("adj")) is None:
        raise BadData(f"{arrays.path} has no array 'edge_index'; it also has {', '.join(arrays.unread)}")
    if adjacency.shape != (nodes, nodes):
        raise arrays.error("adj_shape", f"it is {adjacency.shape}, but there are {nodes:,} nodes")
    weights = arrays.finite("adj_data", adjacency.data[adjacency.data != 0])
    return torch.from_numpy(np.stack(adjacency.nonzero()).astype(np.int64)), weights


def _batch(arrays: Arrays, edges: Tensor, nodes: int) -> Tensor | None:
    if arrays.key("batch") is None:
        return None
    batch = arrays.whole("batch", nodes)
    if batch.shape != (nodes,) or not batch.bincount().all():
        raise arrays.error("batch", f"it must give each of {nodes:,} nodes a graph, from 0 without gaps")
    if len(crossing := (batch[edges[0]] != batch[edges[1]]).nonzero()):
        raise arrays.error("batch", f"edge {int(crossing[0])} joins two graphs")
    return batch


def _labels(arrays: Arrays, rows: int, options: DatasetOptions) -> Labels:
    if (key := arrays.key(*LABELS)) is None:
        return unlabelled(rows)
    y, where = arrays.read(key, "biufSU"), f"{arrays.path}, array {key!r}"
    if (
        y.ndim == 2
        and len(y) == rows
        and y.dtype.kind in "biuf"
        and (y.shape[1] > 1 or options.kind == "values")
    ):
        labels = from_matrix(y, where, options)
    else:
        text = arrays.text(key, rows)
        from_zero = (text == "0").any()  # classes that count from 0 leave -1 for none
        labels = from_column(text, where, options, "no label" if from_zero else None)
    if arrays.key("class_names") and all(map(str.isdecimal, labels.names)):
        return _named(labels, arrays.text("class_names", None).fill_null(""), arrays, options)
    return labels


def _named(labels: Labels, given: pl.Series, arrays: Arrays, options: DatasetOptions) -> Labels:
    numbers = list(map(int, labels.names))
    fits = max(numbers, default=-1) < len(given) if labels.y.ndim == 1 else labels.outputs == len(given)
    if not fits or given.is_duplicated().any():
        raise arrays.error("class_names", "it must have a different name for each class")
    if labels.y.ndim > 1:
        return labels._replace(names=tuple(given))
    missing = missing_among(list(given), f"{arrays.path}, array 'class_names'", options, "class")
    kept = tuple(name for name in given if name not in missing)
    numbers = [kept.index(given[number]) if given[number] in kept else UNLABELLED for number in numbers]
    return Labels(torch.tensor([*numbers, UNLABELLED])[labels.y], kept)


def _parts(arrays: Arrays, rows: int) -> Tensor | None:
    parts, found = torch.full((rows,), NO_PART), False
    for part, words in enumerate(PARTS):
        forms = ("{}_mask", "{}_masks", "{}_idx", "{}_index", "idx_{}")
        if (key := arrays.key(*(form.format(word) for form in forms for word in words))) is None:
            continue
        if "mask" not in key and arrays.read(key).dtype != bool:
            members = arrays.whole(key, rows).flatten()
        else:
            mask = arrays.whole(key, 2)
            if mask.ndim == 2:  # several splits, of which this is the first
                mask = mask[:, 0] if len(mask) == rows else mask[0]
            if mask.shape != (rows,):
                raise arrays.error(key, f"it has {mask.numel():,} values, where {rows:,} are needed")
            members = mask.nonzero().flatten()
        if len(twice := members[parts[members] != NO_PART]):
            raise arrays.error(key, f"row {int(twice[0])} is in two parts of the split")
        parts[members], found = part, True
    return parts if found else None


def _ids(arrays: Arrays, rows: int) -> tuple[str, ...]:
    if (key := arrays.key("ids", "node_ids", "node_names")) is None:
        return ()
    ids = arrays.text(key, rows)
    if (at := first(~ids.is_first_distinct() | ids.is_null())) is not None:
        raise arrays.error(key, f"at [{at}] is an empty or duplicate id, {ids[at]!r}")
    return tuple(ids)
