"""A folder with a table of nodes, one of edges and perhaps one of graphs."""

from dataclasses import replace
from pathlib import Path

import polars as pl
import torch
from torch import Tensor

from gmlaas_shared.card import Task
from gmlaas_shared.datasets.dataset import Dataset
from gmlaas_shared.datasets.files.assembly import assemble, tidy_edges, weightless
from gmlaas_shared.datasets.files.columns import HEADERS, ColumnRoles, plain
from gmlaas_shared.datasets.files.formats import Source
from gmlaas_shared.datasets.files.giveaways import refuse_label_copies
from gmlaas_shared.datasets.files.labels import Labels, labels_of, unlabelled, whole
from gmlaas_shared.datasets.files.numbers import matrix
from gmlaas_shared.datasets.files.options import DatasetOptions, note
from gmlaas_shared.datasets.files.splits import agreed, read_parts, split_links
from gmlaas_shared.datasets.files.table import Table, read_table
from gmlaas_shared.datasets.links import link_dataset
from gmlaas_shared.datasets.wholegraphs import degree_features
from gmlaas_shared.errors import BadData
from gmlaas_shared.graphs.tensors import Graph

TABLES = ("nodes", "edges", "graphs")
SUFFIXES = (".csv", ".tsv", ".parquet")
SAME_GRAPH = "of the same graph (to label nodes, use --task node)"
WEIGHTS = ("weight", "weights", "edgeweight", "w")
TOTALS = ("total", "totals", "grand total", "sum", "average")
ENOUGH_ROWS = 50  # for a feature to match the row numbers other than by chance

Targets = tuple[Labels, Tensor | None]  # the labels of nodes or of graphs, and their parts of the split


def find(path: Path) -> Source | None:
    tables: dict[str, Path] = {}
    for file in sorted(path.iterdir()) if path.is_dir() else []:
        kind = file.stem.lower()
        if kind in TABLES and file.suffix.lower() in SUFFIXES:
            if kind in tables:
                raise BadData(f"{path} holds both {tables[kind].name} and {file.name}: keep one")
            tables[kind] = file
    return Source(path.resolve().name, tables, path / "dataset.toml", read_tables) if tables else None


def read_tables(name: str, files: dict[str, Path], options: DatasetOptions, task: Task | None) -> Dataset:
    if absent := [kind for kind in ("nodes", "edges") if kind not in files]:
        beside = next(iter(files.values()))
        raise BadData(f"{beside.parent} has {beside.name} but no {absent[0]}{beside.suffix}")
    nodes, edges = read_table(files["nodes"], options), read_table(files["edges"], options)
    if not len(nodes):
        raise BadData(f"{nodes.path} has no rows below its header")
    edges = _without_weightless(edges)
    of_nodes, of_edges = nodes.columns(), edges.columns()
    graph = of_nodes.take("graph")
    task = task or ("graph" if graph or options.graph or "graphs" in files else "node")
    ids, ends = _join(nodes, of_nodes, edges, of_edges, graph)
    edge_parts = read_parts(edges, of_edges)
    if task == "link":
        _refuse_non_edges(edges)
    if of_edges.rest:
        unused = ", ".join(map(repr, of_edges.rest))
        note(f"{edges.path}: {unused} not read: edges have no weights or features")

    batch = None
    if task != "graph":
        labels, parts = _targets(nodes, of_nodes, wanted=task == "node")
    elif graph is None:
        raise of_nodes.lacks("graph")
    else:
        ids = nodes.keys(graph).unique(maintain_order=True)
        batch = nodes.lookup(graph, nodes.keys(graph), ids, "graph").to_torch()
        if len(crossing := (batch[ends[0]] != batch[ends[1]]).nonzero()):
            raise edges.error(int(crossing[0]), edges.columns().ends()[1], "this edge joins two graphs")
        if "graphs" in files:
            graphs = read_table(files["graphs"], options.model_copy(update={"id": None}))
            labels, parts = _graph_table(graphs, nodes, graph, ids)
        else:
            labels, parts = _targets(nodes, of_nodes, batch=batch)

    x = matrix(nodes, features := of_nodes.features())
    headers = features if len(features) == x.shape[1] else []  # a column of lists gives several
    refuse_label_copies(x, labels.y, batch, nodes.path, options, headers)
    if headers and options.features is None:
        _note_counters(nodes, headers, x)
    # The link task has no direction, so there is nothing to ask about.
    rules = options.model_copy(update={"directed": False}) if task == "link" else options
    whole_graph = tidy_edges(Graph(x, ends, batch=batch), edges.path, rules)
    data = assemble(name, whole_graph, labels, path=nodes.path, options=options, parts=parts, ids=tuple(ids))
    if task != "link":
        return data
    if edge_parts is None:
        data = link_dataset(data)
    else:
        data = split_links(data, edges, edge_parts[0], ends, edge_parts[1])
    # Degrees in the whole graph would count the held-out edges.
    return data if features else data.with_fields(x=degree_features(data.edge_index, len(x)))


def _without_weightless(edges: Table) -> Table:
    columns = edges.columns()
    columns.ends()
    for column in columns.rest:
        if plain(column) in WEIGHTS and not edges.frame[column].dtype.is_nested():
            weights = edges.text(column).str.replace(",", ".").cast(pl.Float64, strict=False)
            kept = pl.Series(~weightless(weights.to_numpy(), column, edges.path, edges.options))
            edges = replace(edges, frame=edges.frame.filter(kept), rows=edges.rows.filter(kept))
    return edges


def _join(
    nodes: Table, of_nodes: ColumnRoles, edges: Table, of_edges: ColumnRoles, graph: str | None
) -> tuple[pl.Series, Tensor]:
    """The nodes' ids, and the edges between their positions. Where edges name a graph, ids include it."""
    ids, scope = nodes.keys(column := of_nodes.id()), of_edges.take("graph") if graph else None
    if graph and scope:
        ids = nodes.keys(graph) + "/" + ids
    try:
        nodes.require_distinct(column, ids)
    except BadData as error:
        hint = f"; if ids start again in each graph, give {edges.path.name} a graph column too"
        raise BadData(f"{error}{hint if graph and not scope else ''}") from None
    headers = of_edges.ends()
    if all(header in ids and (len(header) == 1 or header[-1].isdigit()) for header in headers):
        raise BadData(f"{edges.path} starts with two nodes, {headers}: its header must be source,target")
    prefix = edges.keys(scope) + "/" if scope else ""
    ends = [edges.lookup(end, prefix + edges.keys(end), ids, "node") for end in headers]
    last = len(ids) - 1
    if ids[last].lower() in TOTALS and not any((end == last).any() for end in ends):
        raise nodes.error(last, column, f"{ids[last]!r} looks like a row of totals, not a node; remove it")
    return ids, torch.stack([end.to_torch() for end in ends])


def _refuse_non_edges(edges: Table) -> None:
    """Tables for link prediction often list both kinds of pair, which would all become edges."""
    columns = edges.columns()
    columns.ends()
    for column in (name for name in columns.rest if plain(name) in HEADERS["label"]):
        marks = whole(edges.text(column)).str.to_lowercase()
        if marks.is_in(["0", "-1", "false", "1", "true"]).all() and marks.is_in(["0", "-1", "false"]).any():
            hint = edges.options.hint(f'ignore = ["{column}"]')
            raise BadData(
                f"{edges.path}, column {column!r}: this seems to mark non-edges, but every row is read as an "
                f"edge; remove those rows, or {hint}"
            )


def _targets(
    table: Table, columns: ColumnRoles, *, wanted: bool = True, batch: Tensor | None = None
) -> Targets:
    """Their columns are taken even if not `wanted`, so that they never become features."""
    column, split = columns.take("label"), read_parts(table, columns)
    if column is None and table.options.label:
        raise columns.lacks("label")
    labels, parts = unlabelled(len(table)), split[1] if split and wanted else None
    if column is not None and wanted:
        labels = labels_of(table.text(column), f"{table.path}, column {column!r}", table.options)
    if batch is None:
        return labels, parts
    count = int(batch.max()) + 1
    y = agreed(table, column or "", labels.y, batch, count, SAME_GRAPH)
    parts = None if split is None else agreed(table, *split, batch, count, SAME_GRAPH)
    return Labels(y, labels.names), parts


def _graph_table(graphs: Table, nodes: Table, graph: str, ids: pl.Series) -> Targets:
    columns = graphs.columns()
    keys = graphs.keys(key := columns.take("graph") or columns.id())
    graphs.require_distinct(key, keys)
    nodes.lookup(graph, nodes.keys(graph), keys, "graph")
    order = graphs.lookup(key, keys, ids, "graph, with no nodes:").to_torch().argsort()
    (y, names, _), parts = _targets(graphs, columns)
    if columns.rest:
        note(f"{graphs.path}: {', '.join(map(repr, columns.rest))} not read: only nodes have features")
    return Labels(y[order], names), None if parts is None else parts[order]


def _note_counters(nodes: Table, features: list[str], x: Tensor) -> None:
    """Point out a feature that is the row number under another name."""
    if len(x) < ENOUGH_ROWS:
        return
    counting = (x[:ENOUGH_ROWS].diff(dim=0) == 1).all(0)
    for column in counting.nonzero().flatten()[:3]:
        header = features[column]
        hint = nodes.options.hint(f'ignore = ["{header}"]')
        note(f"{nodes.path}, column {header!r}: this feature counts the rows; to leave it out, {hint}")
