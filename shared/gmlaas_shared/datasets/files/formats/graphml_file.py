"""A GraphML file, as NetworkX, igraph, Gephi and Cytoscape write it. Its attributes are read as columns."""

import io
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

import polars as pl

from gmlaas_shared.card import Task
from gmlaas_shared.datasets.dataset import Dataset
from gmlaas_shared.datasets.files.formats import Source
from gmlaas_shared.datasets.files.options import DatasetOptions
from gmlaas_shared.datasets.files.table import from_frame
from gmlaas_shared.datasets.files.table_dataset import from_tables
from gmlaas_shared.datasets.files.text import inner, read_bytes
from gmlaas_shared.errors import BadData


def find(path: Path) -> Source | None:
    if not (path.is_file() and inner(path).suffix.lower() == ".graphml"):
        return None
    return Source(inner(path).stem, {"graph": path}, inner(path).with_suffix(".dataset.toml"), read_graphml)


def read_graphml(name: str, files: dict[str, Path], options: DatasetOptions, task: Task | None) -> Dataset:
    graph = _parse(path := files["graph"])
    nodes = [own | {"id": node} for node, own in graph.nodes(data=True)]
    edges = [own | {"source": source, "target": target} for source, target, own in graph.edges(data=True)]
    directed = graph.is_directed() if options.directed is None else options.directed
    if directed and not graph.is_directed():
        directed = False  # NetworkX does not keep which end of an undirected edge came first
    rules = {"directed": directed, "decimal": options.decimal or ".", "id": "id"}
    options = options.model_copy(update=rules | {"source": "source", "target": "target"})
    frames = {
        "nodes": _frame(nodes, graph.graph["node_default"], ["id"]),
        "edges": _frame(edges, graph.graph["edge_default"], ["source", "target"]).drop("id", strict=False),
    }
    of_nodes, of_edges = (from_frame(path, frames[key], options.for_table(key, path, None)) for key in frames)
    return from_tables(name, of_nodes, of_edges, None, task)


def _parse(path: Path) -> Any:
    import networkx as nx

    content = read_bytes(path).replace(
        b"<graphml>", f'<graphml xmlns="{nx.GraphMLReader.NS_GRAPHML}">'.encode()
    )
    try:
        with warnings.catch_warnings(action="ignore"):
            graphs = list(nx.GraphMLReader()(path=io.BytesIO(content)))
    except (ParseError, nx.NetworkXError, ValueError, KeyError) as error:
        raise BadData(f"{path} cannot be read as GraphML: {str(error)[:100]}") from None
    if len(graphs) != 1:
        raise BadData(
            f"{path} holds {len(graphs)} graphs, not one; for many, give each node a `graph` in one"
        )
    return graphs[0]


def _frame(rows: Sequence[Mapping[str, Any]], defaults: Mapping[str, Any], first: list[str]) -> pl.DataFrame:
    """Columns come in the order in which attributes first appear."""
    columns = {}
    for name in dict.fromkeys([*first, *(name for row in rows for name in row), *defaults]):
        cells = (row.get(name, defaults.get(name)) for row in rows)
        columns[name] = pl.Series([None if cell is None else str(cell) for cell in cells], dtype=pl.String)
    return pl.DataFrame(columns)
