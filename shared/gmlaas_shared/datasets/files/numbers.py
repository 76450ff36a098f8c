"""A table's columns as a matrix of finite numbers."""

import re
from collections.abc import Sequence

import numpy as np
import polars as pl
import torch
from torch import Tensor

from gmlaas_shared.datasets.files.columns import is_number, matching, plain
from gmlaas_shared.datasets.files.options import quoted
from gmlaas_shared.datasets.files.table import Table, as_text, first

TRUTH = {"true": "1", "false": "0"}
VECTORS = ("x", "feat", "feats", "features", "embedding")  # whose cells may be lists without brackets
THOUSANDS = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"  # or a number with three decimals
GROUPED = r"^\s*[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?\s*$"  # a number like 1,234,567, and no list
MOST_HOT = 100_000


def matrix(table: Table, columns: Sequence[str], dtype: type[pl.DataType] = pl.Float32) -> Tensor:
    """One column each, or several where the cells are lists."""
    cells = [_unpacked(table, table.frame[column]) for column in columns]
    mark = _decimal_mark(table, [each for each in cells if each.dtype == pl.String])
    widths = [len(each) // max(len(table), 1) for each in cells]
    values = np.empty((sum(widths), len(table)), np.float32 if dtype == pl.Float32 else np.float64)
    start = 0
    for each, width in zip(cells, widths, strict=True):
        block = _numbers(each, mark, dtype).to_numpy()
        if not (finite := np.isfinite(block)).all():
            at = int(finite.argmin())
            raise table.error(at // width, each.name, _fault(table, each, at, block[at], mark))
        values[start : start + width] = block.reshape(len(table), width).T
        start += width
    return torch.from_numpy(values).T.contiguous()


def _unpacked(table: Table, cells: pl.Series) -> pl.Series:
    """A column of lists, as their items row after row. Any other stays as it is."""
    if table.options.multi_hot and matching([cells.name], table.options.multi_hot):
        return _multi_hot(table, cells)
    if cells.dtype == pl.String and len(cells):
        top = (cells[0] or "").strip()
        without_brackets = plain(cells.name) in VECTORS and top.count(",") > (table.separator != ",")
        several = top.count(",") > 1 and all(map(is_number, top.split(","))) and not re.match(GROUPED, top)
        if top.startswith("[") or without_brackets or several:
            cells = cells.str.extract_all(r"[^\s,\[\]]+")
    if not isinstance(cells.dtype, pl.List | pl.Array) or cells.dtype.inner.is_nested():
        if cells.dtype.is_temporal() or cells.dtype.is_nested() or cells.dtype == pl.Binary:
            raise table.error(0, cells.name, f"a {cells.dtype} is not a number; {_leave_out(table, cells)}")
        return cells if cells.dtype.is_numeric() or cells.dtype == pl.Boolean else cells.cast(pl.String)
    sizes = cells.cast(pl.List(cells.dtype.inner)).list.len().fill_null(0)
    if (at := first((sizes != sizes[0]) | (sizes == 0))) is not None:
        cause = f"{sizes[at]} values, where the first row has {sizes[0]}" if at else "the list is empty"
        hint = table.options.hint(f'multi_hot = ["{cells.name}"]')
        raise table.error(at, cells.name, f"{cause}; if these are the numbers of features, {hint}")
    return cells.explode()


def _multi_hot(table: Table, cells: pl.Series) -> pl.Series:
    """Lists of the features that are 1, as all features row after row."""
    if cells.name in table.origins and (at := first(table.origins[cells.name][1].is_null())) is not None:
        raise table.error(at, cells.name, "this is empty")
    if not cells.dtype.is_nested():
        cells = as_text(cells).str.extract_all(r"[^\s,;|\[\]]+")
    lists = cells.cast(pl.List(pl.Float64), strict=False)
    sizes = lists.list.len().fill_null(0)
    rows, numbers = np.arange(len(lists)).repeat(sizes), lists.filter(sizes > 0).explode().to_numpy()
    if len(wrong := np.flatnonzero(~((numbers >= 0) & (numbers < MOST_HOT) & (numbers == numbers.round())))):
        raise table.error(
            int(rows[wrong[0]]), cells.name, f"this must list numbers from 0 to {MOST_HOT - 1:,}"
        )
    hot = np.zeros((len(lists), int(numbers.max(initial=0)) + 1), np.float32)
    hot[rows, numbers.astype(np.int64)] = 1
    return pl.Series(cells.name, hot.ravel())


def _decimal_mark(table: Table, columns: list[pl.Series]) -> str:
    """A file shows its mark by a number like 0,5. With only the likes of 1,234, it has to be told."""
    if table.options.decimal or not columns:
        return table.options.decimal or "."
    marked = pl.concat([cells.filter(cells.str.contains("[.,]")) for cells in columns]).str.strip_chars()
    marked = marked.filter(marked.str.contains(r"^[+\-\u2212]?\d*[.,]\d+([eE][+-]?\d+)?$"))
    if table.separator == "," and marked.str.contains(".", literal=True).any():
        return "."
    if len(proof := marked.filter(~marked.str.contains(THOUSANDS))):
        return "," if proof.str.contains(",").mean() > 0.5 else "."  # type: ignore[operator]
    for cells in columns if len(marked) else []:
        if (at := first(as_text(cells) == marked[0])) is not None:
            hint = table.options.hint('decimal = ","')
            cause = f'{marked[0]!r} may have decimals or thousands; {hint}, or `decimal = "."`'
            raise table.error(at * len(table) // len(cells), cells.name, cause)
    return "."


def _numbers(cells: pl.Series, mark: str, dtype: type[pl.DataType]) -> pl.Series:
    """Null where a cell is no number."""
    if cells.dtype == pl.String and mark == ",":  # a point then groups thousands, or is a slip
        cells = cells.str.replace_many([",", "."], [".", "!"])
    numbers = cells.cast(dtype, strict=False)
    if numbers.has_nulls() and cells.dtype == pl.String:
        tidied = (
            as_text(cells).str.normalize("NFKC").str.to_lowercase().str.replace("\u2212", "-").replace(TRUTH)
        )
        numbers = tidied.cast(dtype, strict=False)
    return numbers


def _fault(table: Table, cells: pl.Series, at: int, value: float, mark: str) -> str:
    if (cell := cells[at]) is None or not str(cell).strip():
        return "this is empty, and a number is needed"
    if np.isinf(value):
        return f"{cell!r} is infinite, or too large for a 32-bit float"
    if not str(cell).strip("0123456789+-., "):
        return f"{quoted(cell)} is not a number: write {mark!r} before the decimals and no other separator"
    label = "" if table.options.label else f""", or if it is the label, `label = "{cells.name}"`"""
    shown = quoted(cell) if isinstance(cell, str) else cell
    return f"{shown} is not a number; {_leave_out(table, cells)}{label * (table.options.entry[0] == 'nodes')}"


def _leave_out(table: Table, cells: pl.Series) -> str:
    return "to leave the column out, " + table.options.hint(f'ignore = ["{cells.name}"]')
