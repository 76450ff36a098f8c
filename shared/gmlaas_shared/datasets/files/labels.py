"""Labels as people write them, as class numbers."""

import json
import re
from typing import Literal, NamedTuple

import polars as pl
import torch
from torch import Tensor

from gmlaas_shared.datasets.dataset import UNLABELLED
from gmlaas_shared.datasets.files.options import DatasetOptions, note, some
from gmlaas_shared.errors import BadData

PLACEHOLDERS = ("na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n", "?", "-", "-1")
# Compared by their letters alone, so that `[Unknown]`, `no_label` and `N.A.` match too.
UNKNOWN = {
    *("na", "nan", "nil", "null", "none", "missing", "tbd", "nolabel", "nodata"),
    *("unk", "unknown", "unlabelled", "unlabeled", "undefined", "unspecified", "unassigned", "unclassified"),
    *("notknown", "notlabelled", "notlabeled", "notavailable", "notapplicable", "notspecified", "notset"),
}
MANY_CLASSES = 20
SYMBOL = 2  # characters at most

MinusOne = Literal["class", "no label"] | None  # what -1 is, where the file format settles that


class NotClasses(BadData):
    """A column with too many different values."""


class Labels(NamedTuple):
    y: Tensor
    names: tuple[str, ...]  # of the classes, or of the outputs if they have any
    kind: str = "classes"

    @property
    def outputs(self) -> int:
        return len(self.names) if self.y.ndim == 1 else self.y.shape[1]


def unlabelled(rows: int) -> Labels:
    return Labels(torch.full((rows,), UNLABELLED), ())


def whole(text: pl.Series) -> pl.Series:
    """1.0 as 1: pandas writes a column of whole numbers so once one of them is missing."""
    return text.str.replace(r"^(-?\d+)[.,]0+$", "$1")


def labels_of(text: pl.Series, where: str, options: DatasetOptions, minus_one: MinusOne = None) -> Labels:
    """Classes are in order of value if all are numbers, else of their names."""
    distinct = text.drop_nulls().unique(maintain_order=True)
    spelled = one_spelling(whole(distinct), text, where, options)
    found = spelled.unique().sort().to_list()
    missing = missing_among(found, where, options, minus_one)
    names = pl.Series([name for name in found if name not in missing], dtype=pl.String)
    if not (values := names.cast(pl.Float64, strict=False)).has_nulls():
        names = names.gather(values.arg_sort())
    numbers = spelled.replace_strict(names, range(len(names)), default=UNLABELLED, return_dtype=pl.Int64)
    y = text.replace_strict(distinct, numbers, default=UNLABELLED, return_dtype=pl.Int64)
    if len(names) > max(MANY_CLASSES, (labelled := int((y != UNLABELLED).sum())) / 2):
        amounts = options.hint('kind = "values"')
        raise NotClasses(
            f"{where}: {labelled:,} labels with {len(names):,} different values are not classes"
            + ("" if values.has_nulls() else f"; if they are measurements, {amounts}")
        )
    loose = names.str.to_lowercase().str.replace_all(r"[\s_]", "")
    if len(alike := names.filter(loose.is_duplicated())) and not options.exact_labels:
        note(f"{where}: these look alike, but are different classes: {some(alike.to_list())}")
    return Labels(y.to_torch(), tuple(names))


def one_spelling(names: pl.Series, text: pl.Series, where: str, options: DatasetOptions) -> pl.Series:
    """For each name, the commonest in `text` of those that differ only in case, width or a last stop.

    In a symbol, case matters: Co is cobalt and CO is not.
    """
    bare = whole(names.str.normalize("NFKC").str.replace(r"([^.。])[.。]$", "$1"))
    keys = bare.str.to_lowercase().zip_with(bare.str.len_chars() > SYMBOL, bare)
    if options.exact_labels or keys.n_unique() == names.n_unique():
        return names
    counts = dict(whole(text).rename("name").value_counts().iter_rows())
    plain, chosen = set(bare), dict[str, str]()
    for key, name in sorted(
        zip(keys, names, strict=True), key=lambda each: (each[1] not in plain, -counts[each[1]])
    ):
        chosen.setdefault(key, name)
    merged = keys.replace_strict(chosen)
    others, hint = names.filter(names != merged).unique().sort(), options.hint("exact_labels = true")
    note(f"{where}: read {some(others.to_list())} as other spellings; if they are names of their own, {hint}")
    return merged


def missing_among(found: list[str], where: str, options: DatasetOptions, minus_one: MinusOne) -> list[str]:
    """Those of these labels that stand for none. A guess is noted, whichever way it goes."""
    words = [name for name in found if name != "-1" and is_placeholder(name)]
    if options.missing is not None:
        # An empty list says that every label is a class. Any other may just have left one out.
        if options.missing and (kept := [name for name in words if name not in options.missing]):
            note(f"{where}: read {some(kept)} as a class, since `missing` in {options.file} lacks it")
        return options.missing
    guessed, settled = list(words), ["-1"] if minus_one == "no label" else []
    if "-1" in found and minus_one is None:
        others = set(found).difference(words, ["-1"])
        if others == {"0", "1"}:
            hint = f"{options.hint(_missing_line(['-1', *words]))}, or `{_missing_line(words)}`"
            raise BadData(f"{where}: -1 beside 0 and 1 may be a class or no label; {hint}")
        if others not in ({"1"}, {"+1"}) and "-2" not in others:
            guessed.append("-1")
    if guessed:
        hint = options.hint(_missing_line([name for name in settled if name in found]))
        note(f"{where}: read {some(guessed)} as no label; if that is a class, {hint}")
    return guessed + settled


def is_placeholder(name: str) -> bool:
    letters = re.sub(r"[\s_./<>()\[\]#?-]", "", name.lower())
    return name.lower() in PLACEHOLDERS or letters in UNKNOWN or not name.strip("?-.")


def _missing_line(names: list[str]) -> str:
    return f"missing = {json.dumps(names)}"
