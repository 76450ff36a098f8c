"""A user's own split. A row's part is 0, 1 or 2 for train, val or test, or else NO_PART."""

import polars as pl
import torch
from torch import Tensor

from gmlaas_shared.datasets.dataset import Dataset, random_split
from gmlaas_shared.datasets.files.columns import MASKS, ColumnRoles
from gmlaas_shared.datasets.files.labels import PLACEHOLDERS
from gmlaas_shared.datasets.files.numbers import matrix
from gmlaas_shared.datasets.files.options import note, quoted
from gmlaas_shared.datasets.files.table import Table, first
from gmlaas_shared.datasets.links import link_dataset, links_of
from gmlaas_shared.errors import BadData

TRAIN, VAL, TEST, NO_PART = 0, 1, 2, -1
PARTS = {
    **dict.fromkeys(["train", "training"], TRAIN),
    **dict.fromkeys(["val", "valid", "validation", "dev"], VAL),
    **dict.fromkeys(["test", "testing"], TEST),
    **dict.fromkeys(["", "unused", "unlabelled", "unlabeled", *PLACEHOLDERS], NO_PART),
}


def read_parts(table: Table, columns: ColumnRoles) -> tuple[str, Tensor] | None:
    """The split column, or the first of the masks, and each row's part."""
    split = columns.take("split")
    masks = {part: name for part, role in enumerate(MASKS) if (name := columns.take(role))}
    if split is not None and masks:
        raise BadData(f"{table.path}: both {split!r} and {masks.popitem()[1]!r} give a split; keep one")
    if split is not None:
        words = table.text(split)
        lower = words.fill_null("").str.to_lowercase()
        found = lower.replace_strict(PARTS, default=None, return_dtype=pl.Int64)
        if (at := first(found.is_null())) is not None:
            raise table.error(at, split, f"{quoted(words[at])} is not train, val, test or empty")
        return split, found.to_torch()
    if table.options.split and table.options.entry[0] != "edges" and not masks:
        raise columns.lacks("split")
    parts = torch.full((len(table),), NO_PART)
    for part, name in masks.items():
        mask = matrix(table, [name])[:, 0]
        for wrong, cause in (
            ((mask != 0) & (mask != 1), "a mask is true or false, or 1 or 0"),
            ((mask == 1) & (parts != NO_PART), "this row is in two parts of the split"),
        ):
            if wrong.any():
                raise table.error(int(wrong.nonzero()[0]), name, cause)
        parts[mask == 1] = part
    return (next(iter(masks.values())), parts) if masks else None


def agreed(table: Table, column: str, values: Tensor, groups: Tensor, count: int, what: str) -> Tensor:
    """One value for each of `count` groups, from rows that repeat it or have -1, or NaN among floats."""
    if values.is_floating_point():
        distinct, codes = values.nan_to_num().unique(return_inverse=True)
        codes = codes.masked_fill(values.isnan(), -1)
        codes = torch.stack([agreed(table, column, each, groups, count, what) for each in codes.T], 1)
        return torch.where(codes < 0, torch.nan, distinct[codes])
    rows = (values >= 0).nonzero().flatten()
    earliest = torch.full((count,), len(values)).scatter_reduce_(0, groups[rows], rows, "amin")
    result = torch.cat([values, values.new_tensor([-1])])[earliest]
    if len(differing := rows[result[groups[rows]] != values[rows]]):
        other = table.rows[int(earliest[groups[differing[0]]])]
        raise table.error(int(differing[0]), column, f"this differs from row {other}, which is {what}")
    return result


def split_of(parts: Tensor, labelled: Tensor, where: str) -> list[Tensor]:
    """Train, validation and test rows. A train or test part that is not named is all the other rows."""
    if skipped := int((~labelled & (parts != NO_PART)).sum()):
        note(f"{where}: {skipped:,} rows are left out of the split, as they have no label")
    train, val, test, rest = ((labelled & (parts == part)).nonzero().flatten() for part in (0, 1, 2, NO_PART))
    if len(rest) and bool(len(train)) != bool(len(test)):
        note(f"{where}: the {len(rest):,} rows with no part are the {'test' if len(train) else 'train'} set")
        train, test = (train, rest) if len(train) else (rest, test)
    if labelled.any() and not (len(train) and len(test)):
        raise BadData(f"{where}: the split has no labelled {'test' if len(train) else 'train'} rows")
    if len(train) > 1 and not len(val):
        note(f"{where}: there are no val rows, so a tenth of the train rows are used for that")
        val, *others = (train[rows] for rows in random_split(len(train), 0.1, 0.1))
        train = torch.cat(others).sort().values
    return [train, val, test]


def split_links(data: Dataset, table: Table, column: str, ends: Tensor, parts: Tensor) -> Dataset:
    """The link task, with these edges in these parts. Every other edge is for training."""
    links, nodes = links_of(data), len(data.x)
    low, high = ends.sort(0).values
    codes, listed = links[0] * nodes + links[1], low * nodes + high
    if len(absent := (~torch.isin(listed, codes) & (low != high)).nonzero()):
        raise table.error(int(absent[0]), column, f"this pair is not an edge of {data.name}")
    parts = parts.masked_fill(low == high, NO_PART)
    parts = agreed(table, column, parts, torch.searchsorted(codes, listed), len(codes), "the same edge")
    everything = torch.ones_like(parts, dtype=torch.bool)
    return link_dataset(data, split_of(parts.clamp(min=TRAIN), everything, str(table.path)))
