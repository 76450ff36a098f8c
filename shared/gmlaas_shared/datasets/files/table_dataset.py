"""A dataset from a table of nodes, one of edges and perhaps one of graphs, whatever files they come from."""

from dataclasses import replace
from functools import partial

import polars as pl
import torch
from torch import Tensor

from gmlaas_shared.card import Task
from gmlaas_shared.datasets.dataset import Dataset
from gmlaas_shared.datasets.files.assembly import assemble, tidy_edges
from gmlaas_shared.datasets.files.codes import count_codes, is_molecules
from gmlaas_shared.datasets.files.columns import ColumnRoles
from gmlaas_shared.datasets.files.edge_columns import edge_fields, refuse_non_edges, without_weightless
from gmlaas_shared.datasets.files.giveaways import refuse_label_copies
from gmlaas_shared.datasets.files.labels import MANY_CLASSES, Labels, NotClasses, unlabelled
from gmlaas_shared.datasets.files.numbers import matrix
from gmlaas_shared.datasets.files.options import note, some
from gmlaas_shared.datasets.files.splits import agreed, read_parts, split_links
from gmlaas_shared.datasets.files.table import Table, as_text
from gmlaas_shared.datasets.files.targets import from_column, from_columns, from_lists
from gmlaas_shared.datasets.links import link_dataset
from gmlaas_shared.datasets.wholegraphs import degree_features
from gmlaas_shared.errors import BadData
from gmlaas_shared.graphs.tensors import Graph

SAME_GRAPH = "of the same graph (to label nodes, use --task node)"
TOTALS = ("total", "totals", "grand total", "sum", "average")
ENOUGH_ROWS = 50  # for a feature to match the row numbers other than by chance

Targets = tuple[Labels, Tensor | None]  # the labels of nodes or of graphs, and their parts of the split


def from_tables(name: str, nodes: Table, edges: Table, graphs: Table | None, task: Task | None) -> Dataset:
    if not len(nodes):
        raise BadData(f"{nodes.path} has no rows below its header")
    options, edges = nodes.options, without_weightless(edges)
    of_nodes, of_edges = nodes.columns(), edges.columns()
    graph = of_nodes.take("graph")
    task = task or ("graph" if graph or options.graph or graphs is not None else "node")
    ids, ends = _join(nodes, of_nodes, edges, of_edges, graph)
    edge_parts = read_parts(edges, of_edges)
    if task == "link":
        refuse_non_edges(edges)
    fields, edge_headers = edge_fields(edges, of_edges)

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
        if graphs is not None:
            labels, parts = _graph_table(graphs, nodes, graph, ids)
        else:
            labels, parts = _targets(nodes, of_nodes, batch=batch)

    x, headers = _features(nodes, of_nodes, labels, batch)
    # The link task has no direction, so there is nothing to ask about.
    rules = options.model_copy(update={"directed": False}) if task == "link" else options
    whole_graph = tidy_edges(Graph(x, ends, batch=batch, **fields), edges.path, rules)
    data = assemble(name, whole_graph, labels, path=nodes.path, options=options, parts=parts, ids=tuple(ids))
    codes = partial(count_codes, options=options, integers=is_molecules(whole_graph))
    data = replace(
        data,
        categories=codes(x, "categories", nodes.path, headers=headers),
        edge_categories=codes(fields.get("edge_attr"), "edge_categories", edges.path, headers=edge_headers),
    )
    if task != "link":
        return data
    if edge_parts is None:
        data = link_dataset(data)
    else:
        data = split_links(data, edges, edge_parts[0], ends, edge_parts[1])
    # Degrees in the whole graph would count the held-out edges.
    return data if x.shape[1] else data.with_fields(x=degree_features(data.edge_index, len(x)))


def _features(
    nodes: Table, columns: ColumnRoles, labels: Labels, batch: Tensor | None
) -> tuple[Tensor, list[str]]:
    """And their headers, unless a column of lists gives several."""
    options = nodes.options
    empty = [name for name in columns.rest if nodes.frame[name].null_count() == len(nodes)]
    if empty and options.features is None:
        note(f"{nodes.path}: {some(empty)} left out, as every cell is empty")
        columns.drop(empty)
    x = matrix(nodes, features := columns.features())
    headers = features if len(features) == x.shape[1] else []
    refuse_label_copies(x, labels.y, batch, nodes.path, options, headers)
    if headers and options.features is None:
        _note_counters(nodes, headers, x)
    return x, headers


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
    keys, among = [prefix + edges.keys(end) for end in headers], f"column {column!r} of {nodes.path.name}"
    try:
        ends = [edges.lookup(end, each, ids, "node", among) for end, each in zip(headers, keys, strict=True)]
    except BadData as error:
        raise BadData(f"{error}{_other_id(nodes, column, pl.concat(keys).unique())}") from None
    last = len(ids) - 1
    if ids[last].lower() in TOTALS and not any((end == last).any() for end in ends):
        raise nodes.error(last, column, f"{ids[last]!r} looks like a row of totals, not a node; remove it")
    return ids, torch.stack([end.to_torch() for end in ends])


def _other_id(nodes: Table, column: str, ends: pl.Series) -> str:
    """Advice, if another column has the ids that the edges use."""
    for cells in nodes.frame.drop(column):
        is_id = not cells.dtype.is_nested() and cells.n_unique() == len(cells)
        if is_id and ends.is_in(as_text(cells).implode()).all():
            hint = nodes.options.hint(f'id = "{cells.name}"` and `ignore = ["{column}"]')
            return f"; column {cells.name!r} holds every edge end, so {hint}"
    return ""


def _targets(
    table: Table, columns: ColumnRoles, *, wanted: bool = True, batch: Tensor | None = None
) -> Targets:
    """Their columns are taken even if not `wanted`, so that they never become features."""
    headers, split = columns.labels(), read_parts(table, columns)
    labels = _labels(table, headers, columns, batch) if headers and wanted else unlabelled(len(table))
    parts = split[1] if split and wanted else None
    if batch is None:
        return labels, parts
    count = int(batch.max()) + 1
    y = agreed(table, headers[0] if headers else "", labels.y, batch, count, SAME_GRAPH)
    parts = None if split is None else agreed(table, *split, batch, count, SAME_GRAPH)
    return labels._replace(y=y), parts


def _labels(table: Table, headers: list[str], columns: ColumnRoles, batch: Tensor | None) -> Labels:
    options, header = table.options, headers[0]
    path = table.origins.get(header, (table.path,))[0]
    if len(headers) > 1:
        return from_columns([table.text(each) for each in headers], str(path), options)
    where, cells = f"{path}, column {header!r}", table.frame[header]
    if isinstance(cells.dtype, pl.List | pl.Array) and not cells.dtype.inner.is_nested():
        return from_lists(cells.cast(pl.List(cells.dtype.inner)).cast(pl.List(pl.String)), where, options)
    text = table.text(header)
    if batch is not None:  # a graph's label counts once, or repeated measurements would look like classes
        pairs = pl.DataFrame({"graph": batch.numpy(), "label": text}).to_struct()
        text = text.set(~pairs.is_first_distinct(), None)
    try:
        return from_column(text, where, options)
    except NotClasses as error:
        few = [name for name in columns.rest if 1 < table.frame[name].n_unique() <= MANY_CLASSES]
        hint = options.hint(f'label = "{few[-1] if few else "NAME"}"` and `ignore = ["{header}"]')
        raise BadData(f"{error}; if another column has the classes, {hint}") from None


def _graph_table(graphs: Table, nodes: Table, graph: str, ids: pl.Series) -> Targets:
    columns = graphs.columns()
    keys = graphs.keys(key := columns.take("graph") or columns.id())
    graphs.require_distinct(key, keys)
    nodes.lookup(graph, nodes.keys(graph), keys, "graph")
    order = graphs.lookup(key, keys, ids, "graph, with no nodes:").to_torch().argsort()
    labels, parts = _targets(graphs, columns)
    if columns.rest:
        note(f"{graphs.path}: {some(columns.rest)} not read: only nodes have features")
    return labels._replace(y=labels.y[order]), None if parts is None else parts[order]


def _note_counters(nodes: Table, features: list[str], x: Tensor) -> None:
    """Point out a feature that is the row number under another name."""
    if len(x) < ENOUGH_ROWS:
        return
    counting = (x[:ENOUGH_ROWS].diff(dim=0) == 1).all(0)
    for column in counting.nonzero().flatten()[:3]:
        header = features[column]
        hint = nodes.options.hint(f'ignore = ["{header}"]')
        note(f"{nodes.path}, column {header!r}: this feature counts the rows; to leave it out, {hint}")
