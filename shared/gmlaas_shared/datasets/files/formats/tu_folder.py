"""A folder in the format of the TU collection (Morris et al. 2020), read as PyG's `TUDataset` reads it."""

from pathlib import Path

import polars as pl
import torch
from torch import Tensor

from gmlaas_shared.card import Task
from gmlaas_shared.datasets.dataset import Dataset
from gmlaas_shared.datasets.files.assembly import assemble, tidy_edges
from gmlaas_shared.datasets.files.formats import Source
from gmlaas_shared.datasets.files.labels import labels_of, unlabelled
from gmlaas_shared.datasets.files.numbers import matrix
from gmlaas_shared.datasets.files.options import DatasetOptions, note
from gmlaas_shared.datasets.files.table import Table, read_headless
from gmlaas_shared.errors import BadData
from gmlaas_shared.graphs.tensors import Graph

MAX_NODE_LABELS = 10_000


def find(path: Path) -> Source | None:
    found = sorted(path.glob("*_A.txt")) or sorted(path.glob("raw/*_A.txt"))
    if not found:
        return None
    if len(found) > 1:
        raise BadData(f"{path} holds both {found[0].name} and {found[1].name}: give each a folder")
    name = found[0].name.removesuffix("_A.txt")
    own = [file for file in found[0].parent.glob("*.txt") if file.stem.startswith(f"{name}_")]
    files = {file.stem.removeprefix(f"{name}_"): file for file in own}
    return Source(name, files, path / "dataset.toml", read_tu)


def read_tu(name: str, files: dict[str, Path], options: DatasetOptions, task: Task | None) -> Dataset:
    def read(kind: str, rows: int | None = None, of: str = "nodes") -> Table:
        if kind not in files:
            raise BadData(f"{files['A'].parent} has {files['A'].name} but no {name}_{kind}.txt")
        table = read_headless(files[kind], options)
        if not len(table) or rows not in (None, len(table)):
            wanted = "" if rows is None else f", but there are {rows:,} {of}"
            raise BadData(f"{table.path} has {len(table):,} rows{wanted}")
        return table

    graphs, batch = _whole(read("graph_indicator"), columns=1)[:, 0].unique(return_inverse=True)
    edges = _edges(read("A"), batch)
    blocks = [torch.empty(len(batch), 0)]
    if "node_attributes" in files:
        if options.node_attributes or (options.node_attributes is None and "node_labels" not in files):
            attributes = read("node_attributes", len(batch))
            blocks.append(matrix(attributes, attributes.frame.columns))
        elif options.node_attributes is None:
            hint = options.hint("node_attributes = true")
            note(f"{files['node_attributes']} is not read; to use it, {hint}")
    if "node_labels" in files:
        blocks += _one_hot(read("node_labels", len(batch)))
    labels = unlabelled(len(graphs))
    if "graph_labels" in files:
        table = read("graph_labels", len(graphs), "graphs")
        labels = labels_of(table.text("1"), str(table.path), options, minus_one="class")
    graph = Graph(torch.cat(blocks, dim=1), edges[:, edges[0] != edges[1]], batch=batch)
    graph, ids = tidy_edges(graph, files["A"], options), tuple(map(str, graphs.tolist()))
    return assemble(name, graph, labels, path=files["A"].parent, options=options, ids=ids)


def _whole(table: Table, columns: int | None = None) -> Tensor:
    if columns not in (None, table.frame.width):
        raise table.error(0, "1", f"the row has {table.frame.width} values between commas, not {columns}")
    values = matrix(table, table.frame.columns, pl.Float64)
    _refuse(table, values, values != values.round(), "is not a whole number")
    return values.long()


def _edges(table: Table, batch: Tensor) -> Tensor:
    ends = _whole(table, columns=2)
    unknown = (ends < 1) | (ends > len(batch))
    _refuse(table, ends, unknown, f"is an unknown node: they are 1 to {len(batch):,}")
    graphs = batch[ends - 1]
    _refuse(table, ends, graphs != graphs[:, :1], "is a node of another graph")
    return ends.T - 1


def _one_hot(table: Table) -> list[Tensor]:
    values = _whole(table)
    shifted = values - values.amin(0)
    _refuse(table, values, shifted >= MAX_NODE_LABELS, f"would take over {MAX_NODE_LABELS:,} one-hot columns")
    return [
        torch.zeros(len(column), int(column.max()) + 1).scatter_(1, column[:, None], 1)
        for column in shifted.T
    ]


def _refuse(table: Table, values: Tensor, wrong: Tensor, cause: str) -> None:
    if wrong.any():
        row, column = wrong.nonzero()[0].tolist()
        raise table.error(row, str(column + 1), f"{values[row, column].item()} {cause}")
