"""`dataset.toml`: what a user's files cannot say for themselves."""

import json
import logging
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, PositiveInt, ValidationError

from gmlaas_shared.datasets.files.text import read_text
from gmlaas_shared.errors import BadData, one_line

LONGEST_QUOTE = 40


class TableOptions(BaseModel, frozen=True, extra="forbid", coerce_numbers_to_str=True):
    """What may be said of all tables, or of one. None leaves a matter to the files."""

    header: bool = True
    separator: str | None = Field(None, pattern=r"^[\t -~]$")
    decimal: Literal[".", ","] | None = None
    # Columns, by header or by number:
    id: str | None = None
    label: str | list[str] | None = None  # a list has one column for each output
    split: str | None = None  # of an OGB folder, one of its splits
    graph: str | None = None
    source: str | None = None
    target: str | None = None
    ignore: list[str] = []  # this and the other lists take wildcards
    multi_hot: list[str] = []  # each cell lists the numbers of the features that are 1


class TableFile(TableOptions, frozen=True):
    file: str
    columns: list[str] = []  # names for its first columns
    by_row: bool = False  # it has no ids, and row 0 is node 0


Named = Annotated[
    TableFile, BeforeValidator(lambda given: {"file": given} if isinstance(given, str) else given)
]


class Options(TableOptions, frozen=True):
    """None leaves a matter to the files, with a note or an error where they leave it open."""

    nodes: Named | None = None
    edges: Named | None = None
    graphs: Named | None = None
    join: Annotated[list[Named], BeforeValidator(lambda one: one if isinstance(one, list) else [one])] = []
    kind: Literal["classes", "labels", "values"] | None = None
    directed: bool | None = None
    missing: list[str] | None = None  # labels that stand for none
    exact_labels: bool = False  # `Cat` and `cat.` are two classes
    node_attributes: bool | None = None  # of a TU folder
    features: list[str] | None = None
    edge_features: list[str] | None = None
    edge_weight: str | None = None
    edge_type: str | None = None
    # Columns of codes, perhaps each with its count. In an array, columns are known by their numbers.
    categories: list[str] | dict[str, PositiveInt] | None = None
    edge_categories: list[str] | dict[str, PositiveInt] | None = None


class DatasetOptions(Options, frozen=True):
    """The options in force, and the file that a message should send the user to."""

    file: str = "dataset.toml"
    # Of the one table that they are for, if any:
    entry: tuple[str, str] = ("", "")  # its key in dataset.toml, and its file
    columns: list[str] = []
    by_row: bool = False

    @property
    def label_columns(self) -> list[str]:
        return [self.label] if isinstance(self.label, str) else self.label or []

    def hint(self, line: str) -> str:
        return f"put `{line}` in {self.file}"

    def hint_for_file(self, line: str) -> str:
        """For a setting that should hold for this table only."""
        key, name = self.entry
        if key == "join" or getattr(self, key, None):
            return f"add `{line}` to the entry of {name} in {self.file}"
        return self.hint(f"{key} = {{ file = {json.dumps(name)}, {line} }}" if key else line)

    def for_table(self, key: str, path: Path, own: TableFile | None) -> Self:
        """With what dataset.toml says of one table."""
        changes: dict[str, object] = {"id": None} if key == "graphs" else {}
        if own is not None:
            changes |= {name: getattr(own, name) for name in own.model_fields_set - {"file"}}
            changes["ignore"] = [*self.ignore, *own.ignore]
        return self.model_copy(update=changes | {"entry": (key, path.name)})


def read_options(path: Path) -> DatasetOptions:
    try:
        given = Options.model_validate(tomllib.loads(read_text(path)) if path.exists() else {})
    except ValidationError as error:
        raise BadData(f"{path}: {one_line(error)}") from None
    except tomllib.TOMLDecodeError as error:
        raise BadData(f"{path} is not TOML: {error}") from None
    return DatasetOptions(**dict(given), file=path.name)


def quoted(cell: object) -> str:
    """For a message, cut short."""
    text = str(cell)
    return repr(text if len(text) <= LONGEST_QUOTE else text[: LONGEST_QUOTE - 3] + "...")


def some(names: Sequence[str], most: int = 6) -> str:
    """For a message, the first few."""
    return ", ".join(map(quoted, names[:most])) + f" and {len(names) - most:,} more" * (len(names) > most)


def note(message: str) -> None:
    """Say what was assumed."""
    logging.getLogger(__package__).warning("note: %s", message)
