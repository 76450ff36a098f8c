"""Labels as people write them, as class numbers."""

from typing import NamedTuple

import polars as pl
import torch
from torch import Tensor

from gmlaas_shared.datasets.dataset import UNLABELLED
from gmlaas_shared.datasets.files.options import Context, note
from gmlaas_shared.errors import GmlaasError

PLACEHOLDERS = ("na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n", "?", "-", "-1")
MANY_CLASSES = 20


class Labels(NamedTuple):
    y: Tensor
    names: tuple[str, ...]


def unlabelled(rows: int) -> Labels:
    return Labels(torch.full((rows,), UNLABELLED), ())


def whole(text: pl.Series) -> pl.Series:
    """1.0 as 1: pandas writes a column of whole numbers so once one of them is missing."""
    return text.str.replace(r"^(-?\d+)[.,]0+$", "$1")


def labels_of(text: pl.Series, where: str, options: Context) -> Labels:
    """Classes are in order of value if all are numbers, else of their names."""
    text = whole(text)
    found = text.drop_nulls().unique().sort().to_list()
    missing = _placeholders(found, where, options) if options.missing is None else options.missing
    names = pl.Series([name for name in found if name not in missing], dtype=pl.String)
    if not (values := names.cast(pl.Float64, strict=False)).has_nulls():
        names = names.gather(values.arg_sort())
    y = text.replace_strict(names, range(len(names)), default=UNLABELLED, return_dtype=pl.Int64)
    if len(names) > max(MANY_CLASSES, (labelled := int((y != UNLABELLED).sum())) / 2):
        raise GmlaasError(
            f"{where}: {labelled:,} labels with {len(names):,} different values are not classes; "
            "are they names or measurements?"
        )
    spelled = names.str.normalize("NFKC").str.to_lowercase().str.replace_all(r"[\s_]|\.$", "")
    if len(alike := names.filter(spelled.is_duplicated())):
        note(f"{where}: these look alike, but are different classes: {', '.join(map(repr, alike))}")
    return Labels(y.to_torch(), tuple(names))


def _placeholders(found: list[str], where: str, options: Context) -> list[str]:
    missing = [name for name in found if name.lower() in PLACEHOLDERS]
    numbers = set(found).difference(missing)
    if "-1" in missing and numbers == {"0", "1"}:
        hint = options.hint('missing = ["-1"]')
        raise GmlaasError(f"{where}: -1 beside 0 and 1 may be a class or no label; {hint}, or `missing = []`")
    if "-1" in missing and (numbers in ({"1"}, {"+1"}) or "-2" in numbers):
        missing.remove("-1")
    if missing:
        hint = options.hint("missing = []")
        note(f"{where}: read {', '.join(map(repr, missing))} as no label; if that is a class, {hint}")
    return missing
