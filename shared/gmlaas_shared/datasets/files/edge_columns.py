"""The weights, types and features in a table of edges."""

import re
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import polars as pl
from torch import Tensor

from gmlaas_shared.datasets.files.assembly import say_something, weightless
from gmlaas_shared.datasets.files.columns import HEADERS, ColumnRoles, matching, plain
from gmlaas_shared.datasets.files.labels import one_spelling, whole
from gmlaas_shared.datasets.files.numbers import matrix
from gmlaas_shared.datasets.files.options import note, some
from gmlaas_shared.datasets.files.table import Table
from gmlaas_shared.errors import BadData

WEIGHTS = ("weight", "weights", "edgeweight", "w")
FEATURES = re.compile(r"edge(attr|feat)\d*")  # as PyG and OGB call them


def without_weightless(edges: Table) -> Table:
    columns = edges.columns()
    columns.ends()
    for column in _weight_columns(edges, columns):
        if not edges.frame[column].dtype.is_nested():
            weights = edges.text(column).str.replace(",", ".").cast(pl.Float64, strict=False)
            kept = pl.Series(~weightless(weights.to_numpy(), column, edges.path, edges.options))
            edges = replace(edges, frame=edges.frame.filter(kept), rows=edges.rows.filter(kept))
    return edges


def edge_fields(edges: Table, columns: ColumnRoles) -> tuple[dict[str, Tensor], list[str]]:
    """And the headers of the features. A column taken for its name alone is left out if it does not fit."""
    options, rest = edges.options, columns.rest
    chosen = {
        "edge_weight": _weight_columns(edges, columns)[:1],
        "edge_type": [name for name in rest if plain(name) == plain(options.edge_type or "edge_type")],
        "edge_features": [name for name in rest if FEATURES.fullmatch(plain(name))],
    }
    if options.edge_features is not None:
        chosen["edge_features"] = matching(rest, options.edge_features)
        if absent := [pattern for pattern in options.edge_features if not matching(rest, [pattern])]:
            raise BadData(f"{edges.path} has no column {absent[0]!r}, which {options.file} lists")
    fields = {}
    for setting, (field, read) in READERS.items():
        if not chosen[setting] and getattr(options, setting):
            raise columns.lacks(setting)
        try:
            if chosen[setting] and len(edges) and (values := read(edges, chosen[setting])) is not None:
                fields[field] = values
        except BadData as error:
            if getattr(options, setting):
                raise
            note(f"{some(chosen[setting])} not read: {error}")
    used = {name for names in chosen.values() for name in names}
    if unused := [name for name in rest if name not in used and edges.frame[name].is_not_null().any()]:
        hint = options.hint('edge_features = ["NAME"]')
        note(f"{edges.path}: {some(unused)} not read; to use one, {hint}, or name it as `edge_type`")
    return fields, chosen["edge_features"]


def refuse_non_edges(edges: Table) -> None:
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


def _weight_columns(edges: Table, columns: ColumnRoles) -> list[str]:
    options = edges.options
    if options.edge_weight:
        return [name for name in columns.rest if plain(name) == plain(options.edge_weight)]
    features = matching(columns.rest, options.edge_features or [])
    return [name for name in columns.rest if plain(name) in WEIGHTS and name not in features]


def _weights(edges: Table, columns: list[str]) -> Tensor | None:
    weights = matrix(edges, columns)
    if weights.shape[1] > 1:
        raise edges.error(0, columns[0], "this holds several values, where one is needed")
    if len(negative := np.flatnonzero(weights < 0)):
        raise edges.error(int(negative[0]), columns[0], "a weight is negative; list it under `edge_features`")
    return weights[:, 0] if say_something(weights) else None


def _types(edges: Table, columns: list[str]) -> Tensor:
    """Numbers stay as they are, and names are numbered in sorted order."""
    text = edges.keys(columns[0])
    distinct, where = text.unique(maintain_order=True), f"{edges.path}, column {columns[0]!r}"
    types = text.replace_strict(distinct, one_spelling(whole(distinct), text, where, edges.options))
    if types.str.contains(r"^[0-9]{1,5}$").all():
        return types.cast(pl.Int64).to_torch()
    names = types.unique().sort()
    note(f"{edges.path}: the edge types count from 0 in sorted order: {some(names.to_list())}")
    return edges.lookup(columns[0], types, names, "type").to_torch()


# For each setting of dataset.toml, the graph's field and its reader.
READERS: dict[str, tuple[str, Callable[[Table, list[str]], Tensor | None]]] = {
    "edge_weight": ("edge_weight", _weights),
    "edge_type": ("edge_type", _types),
    "edge_features": ("edge_attr", matrix),
}
