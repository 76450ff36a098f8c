"""A table in a file, whose cells can be pointed at as the user's editor shows them."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import polars as pl

from gmlaas_shared.datasets.files.columns import NO_HEADER, ColumnRoles, is_key, lacks_header
from gmlaas_shared.datasets.files.options import DatasetOptions, quoted
from gmlaas_shared.datasets.files.text import inner, read_bytes, read_text
from gmlaas_shared.errors import BadData

SEPARATORS = ",;\t|"
TITLE_ROWS = 20  # how far down the header may be
ROW = "(row number)"  # the id in a table that has none
POSITIONAL = ("id", "label", "split", "graph", "source", "target")  # options that take a column's number


@dataclass(frozen=True)
class Table:
    path: Path
    frame: pl.DataFrame  # without blank rows
    rows: pl.Series  # their numbers in the file
    options: DatasetOptions
    separator: str
    origins: Mapping[str, tuple[Path, pl.Series]] = field(default_factory=dict)  # of joined columns

    def __len__(self) -> int:
        return len(self.rows)

    def columns(self) -> ColumnRoles:
        return ColumnRoles(self.path, self.frame.columns, self.options)

    def error(self, at: int, column: str, cause: str) -> BadData:
        path, rows = self.origins.get(column, (self.path, self.rows))
        if rows[at] is None:
            return BadData(f"{path} has no row for the node in row {self.rows[at]} of {self.path.name}")
        return BadData(f"{path}, row {rows[at]}, column {quoted(column)}: {cause}")

    def text(self, column: str) -> pl.Series:
        """Its cells as written, less the spaces around them. Empty ones are null."""
        if self.frame[column].dtype.is_nested():
            raise self.error(0, column, "this holds several values, where one is needed")
        return as_text(self.frame[column]).str.normalize("NFC")  # macOS and Windows spell é differently

    def keys(self, column: str) -> pl.Series:
        if (at := first((keys := self.text(column)).is_null())) is not None:
            raise self.error(at, column, "this is empty")
        return keys

    def require_distinct(self, column: str, keys: pl.Series) -> None:
        if (at := first(~keys.is_first_distinct())) is not None:
            earlier = self.rows[int((keys == keys[at]).arg_true()[0])]
            raise self.error(at, column, f"duplicate id {quoted(keys[at])}, first seen in row {earlier}")

    def lookup(self, column: str, keys: pl.Series, known: pl.Series, what: str, among: str = "") -> pl.Series:
        """The position in `known` of each of this column's `keys`. `among` says where `known` is from."""
        found = keys.replace_strict(known, range(len(known)), default=None, return_dtype=pl.Int64)
        if (at := first(found.is_null())) is not None:
            alike = known.filter(_loose(known) == _loose(keys[at : at + 1])[0])
            hint = f" (names are matched as text, and there is {quoted(alike[0])})" if len(alike) else ""
            raise self.error(
                at, column, f"unknown {what} {quoted(keys[at])}{hint}{among and f', not in {among}'}"
            )
        return found


def first(mask: pl.Series) -> int | None:
    hits = mask.arg_true()
    return int(hits[0]) if len(hits) else None


def as_text(cells: pl.Series) -> pl.Series:
    if cells.dtype.is_integer():
        return cells.cast(pl.String)
    if cells.dtype.is_float():  # as pandas stores whole numbers once one is missing
        return cells.fill_nan(None).cast(pl.String).str.strip_suffix(".0")
    return cells.cast(pl.String).str.strip_chars().replace("", None)


def read_table(path: Path, options: DatasetOptions) -> Table:
    if not path.is_file():
        raise BadData(f"{path} is not a file")
    if (suffix := inner(path).suffix.lower()) not in TYPED:
        return _read_csv(path, options)
    kind, read = TYPED[suffix]
    try:
        frame = read(read_bytes(path))
    except (pl.exceptions.PolarsError, ValueError, TypeError, OSError, EOFError) as error:
        raise BadData(f"{path} is not {kind}: {str(error).splitlines()[0][:100]}") from None
    if suffix == ".npy":
        options = options.model_copy(update={"by_row": True})
    return from_frame(path, frame, options)


def from_frame(path: Path, frame: pl.DataFrame, options: DatasetOptions) -> Table:
    headers, options = _named(frame.columns, options.model_copy(update={"header": True}))
    return _table(path, frame, headers, 1, options, ",")


def _from_json(blob: bytes) -> pl.DataFrame:
    """Either records, or for each id its list of features or its label."""
    if not isinstance(content := json.loads(blob), dict):
        return pl.read_json(blob, infer_schema_length=None)
    values = list(content.values())
    if all(isinstance(value, list) for value in values):
        return pl.DataFrame({"id": [*content], "features": pl.Series(values, dtype=pl.List(pl.Float64))})
    return pl.DataFrame({"id": [*content], "label": pl.Series(values, strict=False)})


def _from_npy(blob: bytes) -> pl.DataFrame:
    array = np.load(io.BytesIO(blob), allow_pickle=False)
    return pl.Series("label" if array.ndim == 1 else "features", array).to_frame()


# Files whose columns have types: what a message calls each, and its reader.
TYPED: dict[str, tuple[str, Callable[[bytes], pl.DataFrame]]] = {
    ".parquet": ("a Parquet file", pl.read_parquet),
    ".feather": ("a Feather file", pl.read_ipc),
    ".json": ("JSON with records, or with a value for each id", _from_json),
    ".npy": ("an array with a row for each node", _from_npy),
}


def read_headless(path: Path, options: DatasetOptions) -> Table:
    """Numbers between commas. The columns are called 1, 2 and so on."""
    text = read_text(path)
    width = text.lstrip().partition("\n")[0].count(",") + 1
    frame = _parse(path, text.encode(), ",", 0, [pl.Float64] * width)
    return _table(path, frame, [str(column + 1) for column in range(width)], 1, options, ",")


def _read_csv(path: Path, options: DatasetOptions) -> Table:
    blob = read_text(path).encode()
    lines = [line.decode() for line in islice(io.BytesIO(blob), TITLE_ROWS)]
    if (nul := blob.find(0)) >= 0:
        row = blob.count(b"\n", 0, nul) + 1
        raise BadData(f"{path}, row {row}: a NUL byte is not UTF-8 text; save the file as UTF-8")
    split = partial(split_line, separator=options.separator, spaces=not options.header)
    if not options.header:
        lines = ["" if line.startswith(("#", "%", "sep=")) else line for line in lines]
    filled = [(row, *split(line)) for row, line in enumerate(lines, 1) if line.strip(f"{SEPARATORS} \n")]
    if not filled:
        raise BadData(f"{path} is empty")
    # Titles and comments may come first. They have fewer cells than the header, or none of its names.
    keyed = (line for line in filled if options.header and _is_header(line[2], options))
    row, separator, headers = max(keyed, key=lambda line: min(len(line[2]), 2), default=filled[0])
    if not options.header:
        row, headers = row - 1, [str(at + 1) for at in range(len(headers) - (not headers[-1]))]
    if separator == " ":  # any run of spaces and tabs
        separator, blob = "\t", re.sub(rb"[ \t]+", b"\t", re.sub(rb"(?m)^[ \t]+", b"", blob))
    headers, options = _named(headers, options)
    # Text takes four times the memory of numbers, so what can only be a feature is parsed at once.
    texts = [at < 2 or separator != "," or is_key(name, options) for at, name in enumerate(headers)]
    frame = _parse(path, blob, separator, row, [pl.String if text else pl.Float32 for text in texts])
    return _table(path, frame, headers, row + 1, options, separator)


def _named(headers: list[str], options: DatasetOptions) -> tuple[list[str], DatasetOptions]:
    """The headers in force, and the options with a header wherever they have a column's number."""
    headers = [*options.columns, *headers[len(options.columns) :]][: len(headers)]
    given = {role: getattr(options, role) for role in POSITIONAL}
    if not options.header and not options.columns:
        usual = {"source": "1", "target": "2"} if options.entry[0] == "edges" else {"id": "1"}
        given |= {role: number for role, number in usual.items() if given[role] is None}
    numbered = {str(at + 1): name for at, name in enumerate(headers)}
    numbered |= {str(at - len(headers)): name for at, name in enumerate(headers)}
    for role, name in given.items():
        if isinstance(name, str) and name not in headers:
            given[role] = numbered.get(name, name)
    return headers, options.model_copy(update=given | ({"id": ROW} if options.by_row else {}))


def _is_header(cells: list[str], options: DatasetOptions) -> bool:
    over_an_index = not cells[0] and all(cells[1:])
    return over_an_index or any(is_key(cell, options) for cell in set(cells))


def split_line(line: str, separator: str | None = None, *, spaces: bool = False) -> tuple[str, list[str]]:
    """Its separator and its cells. `spaces` separate them if nothing else does."""
    bare = re.sub('"[^"]*"', "", line)
    separator = separator or max(SEPARATORS, key=bare.count)
    if separator == " " or (spaces and separator not in bare and " " in bare.strip()):
        separator, line = " ", " ".join(line.split())
    try:
        cells = next(csv.reader([line.removeprefix("# ")], delimiter=separator, skipinitialspace=True))
    except csv.Error:  # a cell too long for any header
        cells = []
    return separator, cells or ["..."]


def _parse(
    path: Path, blob: bytes, separator: str, skip: int, types: Sequence[type[pl.DataType]]
) -> pl.DataFrame:
    """One column more than `types`, for what a row has too much. If a cell is no number, all are text."""
    texts: Sequence[type[pl.DataType]] = [pl.String] * (len(types) + 1)
    for attempt in dict.fromkeys([(*types, texts[-1]), tuple(texts)]):
        with suppress(pl.exceptions.ComputeError):
            return pl.read_csv(
                blob,
                has_header=False,
                separator=separator,
                skip_lines=skip,
                schema={str(at): dtype for at, dtype in enumerate(attempt)},
                missing_columns="insert",
                extra_columns="ignore",
                truncate_ragged_lines=True,
                raise_if_empty=False,
            )
    odd = (f", row {row}" for row, line in enumerate(io.BytesIO(blob), 1) if line.count(b'"') % 2)
    raise BadData(f'{path}{next(odd, "")}: a quote is unmatched or misplaced; inside quotes, write it as ""')


def _table(
    path: Path, frame: pl.DataFrame, headers: list[str], start: int, options: DatasetOptions, separator: str
) -> Table:
    rows = pl.int_range(start, start + len(frame), eager=True)
    blank = _empty(frame.to_series()).arg_true()
    for cells in frame if len(blank) else []:  # narrows to the rows that are blank throughout
        blank = blank.filter(_empty(cells.gather(blank)))
    if len(blank) and options.by_row:  # only those at the end, or later rows would belong to other nodes
        blank = blank.filter(blank == pl.int_range(len(frame) - len(blank), len(frame), eager=True))
    if len(blank):
        kept = pl.repeat(True, len(frame), eager=True).scatter(blank, False)
        frame, rows = frame.filter(kept), rows.filter(kept)
    named = []
    for at, (cells, header) in enumerate(zip(frame, [*map(str.strip, headers), ""], strict=False)):
        if header or (at == 0 and not _empty(cells).all()):
            named.append(cells.alias(header or "(index)"))
        elif (stray := first(~_empty(cells))) is not None:
            raise BadData(
                f"{path}, row {rows[stray]}, column {at + 1}: {quoted(cells[stray])} has no header above it; "
                f"is there a {separator!r} too many in this row?"
            )
    if repeated := [name for name, count in Counter(cells.name for cells in named).items() if count > 1]:
        names = '["source", "target"]' if options.entry[0] == "edges" else '["id", "NAME"]'
        fix = f"; rename one, or {options.hint_for_file(f'columns = {names}')}"
        fix = NO_HEADER + options.hint("header = false") if lacks_header(headers) else fix
        raise BadData(f"{path}: two columns are called {quoted(repeated[0])}{fix}")
    if options.by_row:
        named.append(pl.int_range(len(rows), eager=True).alias(ROW))
    return Table(path, pl.DataFrame(named), rows, options, separator)


def _empty(cells: pl.Series) -> pl.Series:
    is_text = cells.dtype == pl.String and cells.null_count() < len(cells)
    return (as_text(cells) if is_text else cells).is_null()


def _loose(keys: pl.Series) -> pl.Series:
    return keys.str.to_lowercase().str.strip_suffix(".0").str.strip_chars_start("0")
