"""What the owner of a trained model knows beside its data: the class order, the split and its predictions."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import polars as pl
import torch
from torch import Tensor

from gmlaas_shared.datasets.dataset import UNLABELLED, Batch, Dataset
from gmlaas_shared.datasets.files.columns import ColumnRoles
from gmlaas_shared.datasets.files.labels import whole
from gmlaas_shared.datasets.files.numbers import matrix
from gmlaas_shared.datasets.files.options import read_options
from gmlaas_shared.datasets.files.splits import NO_PART, read_parts, split_links, split_of
from gmlaas_shared.datasets.files.table import Table, read_table
from gmlaas_shared.errors import BadData, BadSetting


class Predictions(NamedTuple):
    batch: Batch  # the file's rows, with the saved classes for labels
    scores: Tensor | None  # logits or probabilities: one per class, or for links perhaps just one


def with_class_order(data: Dataset, names: Sequence[str]) -> Dataset:
    """The classes numbered as in `names`, which may have some that no row has."""
    if data.kind != "classes":
        raise BadSetting(f"a class order is for classes, but {data.name} has {data.kind}")
    known = _names(data.class_names, data.classes).to_list()
    if len(set(names)) != len(names) or not set(known) <= set(names):
        raise BadSetting(f"the class order must have each class of {data.name} once: {', '.join(known)}")
    numbers = data.y.new_tensor([*map(names.index, known), UNLABELLED])
    return replace(data, classes=len(names), class_names=tuple(names), y=numbers[data.y])


def with_split(data: Dataset, path: Path) -> Dataset:
    """The split in a table of ids, or of edges for the link task."""
    table, columns, rows = _read(path, data)
    if (split := read_parts(table, columns)) is None:
        raise columns.lacks("split")
    if data.task == "link":
        return split_links(data, table, split[0], rows, split[1])
    parts = torch.full((len(data.y),), NO_PART).index_copy_(0, rows, split[1])
    train, val, test = split_of(parts, data.labelled, str(path))
    return replace(data, train=train, val=val, test=test)


def read_predictions(path: Path, data: Dataset) -> Predictions:
    """A table of ids, or of pairs, with the predicted class, a score for each class, or both.

    For labels and values it has a number for each output, which come as scores beside the true labels.
    """
    table, columns, rows = _read(path, data)
    if data.kind != "classes":
        return Predictions(data.select(rows), _outputs(table, columns, data))
    names = _names(data.class_names, data.classes)
    predicted, label = columns.take("prediction"), columns.take("label")
    read_parts(table, columns)
    scored = names.to_list() if set(names) <= set(columns.rest) else columns.rest
    scores = matrix(table, scored) if scored else None
    if scores is not None and scores.shape[1] not in (data.classes, *[1] * (data.task == "link")):
        raise BadData(f"{path} has {scores.shape[1]} columns of scores, but there are {data.classes} classes")
    # Beside predictions or scores, a column of labels has the true ones.
    if column := predicted or (label if scores is None else None):
        labels = table.lookup(column, whole(table.keys(column)), names, "class").to_torch()
    elif scores is None:
        raise columns.lacks("prediction")
    elif scores.shape[1] == 1:
        probabilities = bool(((scores >= 0) & (scores <= 1)).all())
        labels = (scores[:, 0] > 0.5 * probabilities).long()
    else:
        labels = scores.argmax(1)
    if data.task == "link":
        return Predictions(Batch(replace(data.graph, pairs=rows), torch.arange(len(table)), labels), scores)
    return Predictions(data.select(rows)._replace(labels=labels), scores)


def _outputs(table: Table, columns: ColumnRoles, data: Dataset) -> Tensor:
    predicted, label = columns.take("prediction"), columns.take("label")
    read_parts(table, columns)
    named = data.class_names if set(data.class_names) <= set(columns.rest) else ()
    scores = matrix(table, [predicted] if predicted else named or columns.rest or ([label] if label else []))
    if scores.shape[1] != data.classes:
        raise BadData(f"{table.path} has {scores.shape[1]} columns of scores, not {data.classes}")
    return scores


def _read(path: Path, data: Dataset) -> tuple[Table, ColumnRoles, Tensor]:
    """The table, its other columns, and the numbers of its nodes or graphs, or its pairs."""
    table = read_table(path, read_options(path.with_suffix(".dataset.toml")))
    if not len(table):
        raise BadData(f"{path} has no rows below its header")
    columns, what = table.columns(), "graph" if data.task == "graph" else "node"
    ids = _names(data.ids, len(data.y if data.task == "graph" else data.x))

    def numbers(column: str) -> Tensor:
        return table.lookup(column, table.keys(column), ids, what).to_torch()

    if data.task == "link":
        return table, columns, torch.stack([numbers(end) for end in columns.ends()])
    column = (columns.take("graph") if data.task == "graph" else None) or columns.id()
    table.require_distinct(column, table.keys(column))
    return table, columns, numbers(column)


def _names(names: tuple[str, ...], count: int) -> pl.Series:
    return pl.Series(names or range(count)).cast(pl.String)
