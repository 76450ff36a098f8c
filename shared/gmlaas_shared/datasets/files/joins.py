"""Files of labels or features, joined to the table of nodes."""

from dataclasses import replace

import polars as pl

from gmlaas_shared.datasets.files.columns import matching
from gmlaas_shared.datasets.files.table import Table
from gmlaas_shared.errors import BadData


def join(nodes: Table, other: Table) -> Table:
    """With the other's columns, which are empty for a node that it lacks."""
    of_other = other.columns()
    key = of_other.id()
    if other.options.by_row:
        if len(other) != len(nodes):
            raise BadData(f"{other.path} has {len(other):,} rows, but {nodes.path.name} has {len(nodes):,}")
        positions = pl.int_range(len(nodes), eager=True)
    else:
        of_nodes = nodes.columns()
        ids, keys = nodes.keys(column := of_nodes.id()), other.keys(key)
        nodes.require_distinct(column, ids)
        other.require_distinct(key, keys)
        other.lookup(key, keys, ids, "node", among=f"column {column!r} of {nodes.path.name}")
        positions = ids.replace_strict(keys, range(len(keys)), default=None, return_dtype=pl.Int64)
    label = other.options.label if other.options.label != nodes.options.label else None
    split = other.options.split if other.options.split != nodes.options.split else None
    # Without a header, two files would both have a column 2.
    names = {name: f"{other.path.name}:{name}" if name.isdecimal() else name for name in of_other.rest}
    if both := [name for name in names.values() if name in nodes.frame.columns]:
        raise BadData(
            f"both {nodes.path} and {other.path.name} have a column {both[0]!r}; "
            + other.options.hint_for_file(f'ignore = ["{both[0]}"]')
        )
    roles: dict[str, object] = {
        "multi_hot": [*nodes.options.multi_hot, *map(names.get, matching([*names], other.options.multi_hot))]
    }
    if label:
        listed = isinstance(label, list)
        roles["label"] = (
            [*map(names.get, matching([*names], label))] if listed else names.get(str(label), label)
        )
    if split:
        roles["split"] = names.get(split, split)
    cells = other.frame.select(pl.col("*").exclude([n for n in other.frame.columns if n not in names]))
    origin = other.path, other.rows.gather(positions)
    return replace(
        nodes,
        frame=nodes.frame.hstack(cells.rename(names)[positions]) if names else nodes.frame,
        options=nodes.options.model_copy(update=roles),
        origins={**nodes.origins, **dict.fromkeys(names.values(), origin)},
    )
