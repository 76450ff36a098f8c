"""Which kind of output a file's labels are: classes, several yes-or-no labels, or values."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl
import torch
from numpy.typing import NDArray

from gmlaas_shared.datasets.files.labels import Labels, MinusOne, is_placeholder, labels_of, whole
from gmlaas_shared.datasets.files.options import DatasetOptions, note, quoted
from gmlaas_shared.errors import BadData

LONE_VALUES = 5  # with more that occur only once, fractions are measurements and not the names of classes
TRUTH = {"true": "1", "false": "0", "yes": "1", "no": "0"}
GROUPED = r"^[-+\u2212]?\d{1,3}([,.'\s]\d{3})+([.,]\d+)?$"
ITEM = r"([-+.\d][-+.\de]*|nan|none|null|na)"
VECTOR = rf"(?i)^\[\s*{ITEM}([\s,]+{ITEM})+\s*\]$"


def from_column(text: pl.Series, where: str, options: DatasetOptions, minus_one: MinusOne = None) -> Labels:
    """One cell for each row: a class, a value, or with `kind = "labels"` the names of those that apply."""
    kind = options.kind
    if kind != "classes":
        if text.count() and text.str.contains(VECTOR).all():
            return from_lists(text.str.extract_all(r"[^\s,\[\]]+"), where, options)
        found = text.drop_nulls().unique_counts()
        numbers, wrong = _numbers(distinct := text.drop_nulls().unique(maintain_order=True), options)
        grouped = distinct.filter(wrong & distinct.str.contains(GROUPED))
        if kind is None and len(grouped) and (found == 1).sum() > LONE_VALUES:
            hint = options.hint('kind = "classes"')
            raise BadData(
                f"{where}: write {quoted(grouped[0])} with no thousands separator; if it is a class, {hint}"
            )
        # A few words among measurements are slips, which `from_columns` points out.
        measured = ((found == 1) & numbers.is_not_null()).sum() > max(LONE_VALUES, wrong.sum())
        if kind is None and (measured or not wrong.any()) and (numbers.drop_nulls() % 1 != 0).any():
            kind = "values" if measured else "classes"
            other = "classes" if kind == "values" else "values"
            hint = options.hint(f'kind = "{other}"')
            note(f"{where}: read these numbers as {kind}; if they are {other}, {hint}")
        if kind == "labels" and (wrong.any() or not numbers.drop_nulls().is_in([-1.0, 0.0, 1.0]).all()):
            return _from_names(text, options)
    if kind in (None, "classes"):
        return labels_of(text, where, options, minus_one)
    return from_columns([text], where, options.model_copy(update={"kind": kind}))


def from_lists(lists: pl.Series, where: str, options: DatasetOptions) -> Labels:
    """A list of text for each row: an item for each output or, with `kind = "labels"`, those that apply."""
    sizes = lists.list.len().drop_nulls().unique()
    if options.kind == "labels":
        numbers, wrong = _numbers(lists.explode(), options)
        if len(sizes) > 1 or wrong.any() or not numbers.drop_nulls().is_in([-1.0, 0.0, 1.0]).all():
            return _from_names("[" + lists.list.join("|") + "]", options)
    if len(sizes) != 1 or not sizes[0]:
        hint = options.hint('kind = "labels"')
        raise BadData(f"{where}: its lists differ in length; if they name the labels that apply, {hint}")
    columns = [lists.list.get(at).rename("") for at in range(sizes[0])]
    if len(columns) == 1:
        return from_column(columns[0], where, options)
    return from_columns(columns, where, options)


def from_columns(columns: Sequence[pl.Series], where: str, options: DatasetOptions) -> Labels:
    """One column of text for each output, which has its name."""
    values = []
    for text in columns:
        numbers, wrong = _numbers(text, options)
        if wrong.any():
            among = f" in {text.name!r}" * (len(columns) > 1)
            raise BadData(f"{where}: {quoted(text.filter(wrong)[0])}{among} is not a number, nor empty")
        values.append(numbers.to_numpy())
    names = tuple(text.name for text in columns if text.name)
    return from_matrix(np.column_stack(values), where, options, names)


def from_matrix(y: NDArray[Any], where: str, options: DatasetOptions, names: tuple[str, ...] = ()) -> Labels:
    """[rows, outputs], with NaN where one is missing."""
    with np.errstate(over="ignore"):
        y = y.astype(np.float32)
    if np.isinf(y).any():
        raise BadData(f"{where}: a label is infinite, or too large for a 32-bit float")
    marks = pl.Series(options.missing or [], dtype=pl.String).cast(pl.Float32, strict=False).drop_nulls()
    y[np.isin(y, marks)] = np.nan
    found = set(np.unique(y[~np.isnan(y)]).tolist())
    if options.kind == "values" or (options.kind is None and not found <= {-1, 0, 1}):
        return Labels(torch.from_numpy(y), names, "values")
    if not found <= {-1, 0, 1}:
        raise BadData(f"{where}: {max(found - {-1, 0, 1}):g} is neither 0 nor 1, as {options.kind} need")
    if -1 in found:
        if 0 in found:
            hint = options.hint('kind = "values"')
            note(f"{where}: read -1 beside 0 and 1 as no label; if these are amounts, {hint}")
        y[y == -1] = np.nan if 0 in found else 0
    ones, known = (y == 1).sum(1), ~np.isnan(y)
    is_one_hot = ones.max(initial=0) <= 1 and (known.all(1) == known.any(1)).all()
    # A row of zeros is an answer in a table, whose cells can be empty, but usually no label in an array.
    zeros = int((known.all(1) & (ones == 0)).sum())
    if options.kind == "labels" or (options.kind is None and (not is_one_hot or (names and zeros))):
        return Labels(torch.from_numpy(y), names, "labels")
    if not is_one_hot:
        raise BadData(f"{where}: row {int(ones.argmax())} is not one-hot, as classes must be")
    if zeros and options.kind is None:
        hint = options.hint('kind = "labels"')
        note(f"{where}: read as one-hot classes, and {zeros:,} rows of zeros as no label; otherwise {hint}")
    numbers = pl.Series(np.where(ones, (y == 1).argmax(1), np.nan), nan_to_null=True).cast(pl.Int64)
    if names:
        return Labels(numbers.fill_null(-1).to_torch(), names)
    return labels_of(numbers.cast(pl.String), where, options)


def _from_names(text: pl.Series, options: DatasetOptions) -> Labels:
    """Cells like `action|drama` or `['action', 'drama']`. An empty cell has no labels known, and [] none."""
    missing = [cell for cell in text.drop_nulls().unique() if _is_missing(cell, options)]
    lists = text.str.extract_all(r"""[^\s,;|\[\]'"](?:[^,;|\[\]'"]*[^\s,;|\[\]'"])?""")
    unknown = (text.is_null() | text.is_in(missing)).to_numpy()
    names = lists.filter(~unknown).explode().drop_nulls().unique().sort()
    if not (values := names.cast(pl.Float64, strict=False)).has_nulls():
        names = names.gather(values.arg_sort())
    y = np.zeros((len(text), len(names)), np.float32)
    for column, name in enumerate(names):
        y[:, column] = lists.list.contains(name).fill_null(False)
    y[unknown] = np.nan
    return Labels(torch.from_numpy(y), tuple(names), "labels")


def _numbers(text: pl.Series, options: DatasetOptions) -> tuple[pl.Series, pl.Series]:
    """Null where a cell is missing, and which cells are neither missing nor numbers."""
    tidied = text.str.normalize("NFKC").str.to_lowercase().str.replace("\u2212", "-").replace(TRUTH)
    if options.decimal == "," or (
        options.decimal is None and tidied.str.contains(r"^-?\d+,(\d\d?|\d{4,})$").any()
    ):
        tidied = tidied.str.replace_many([",", "."], [".", "!"])
    numbers = tidied.cast(pl.Float64, strict=False).fill_nan(None)
    words = text.filter(numbers.is_null()).drop_nulls().unique()
    wrong = text.is_in([word for word in words if not _is_missing(word, options)]).fill_null(False)
    if options.missing:
        numbers = numbers.set(whole(text).is_in(options.missing).fill_null(False), None)
    return numbers, wrong


def _is_missing(cell: str, options: DatasetOptions) -> bool:
    return is_placeholder(cell) if options.missing is None else cell in options.missing
