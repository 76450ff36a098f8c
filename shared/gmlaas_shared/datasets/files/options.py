"""`dataset.toml`: what a user's files cannot say for themselves."""

import logging
import tomllib
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, PositiveInt, ValidationError

from gmlaas_shared.errors import BadData, one_line

LONGEST_QUOTE = 40


class Options(BaseModel, frozen=True, extra="forbid", coerce_numbers_to_str=True):
    """None leaves a matter to the files, with a note or an error where they leave it open."""

    kind: Literal["classes", "labels", "values"] | None = None
    directed: bool | None = None
    missing: list[str] | None = None  # labels that stand for none
    decimal: Literal[".", ","] | None = None
    node_attributes: bool | None = None  # of a TU folder
    # Columns, by header:
    id: str | None = None
    label: str | None = None
    split: str | None = None
    graph: str | None = None
    source: str | None = None
    target: str | None = None
    features: list[str] | None = None  # these two take wildcards
    ignore: list[str] = []
    # Columns of codes, perhaps each with its count. In an array, columns are known by their numbers.
    categories: list[str] | dict[str, PositiveInt] | None = None
    edge_categories: list[str] | dict[str, PositiveInt] | None = None


class DatasetOptions(Options, frozen=True):
    """The options in force, and the file that a message should send the user to."""

    file: str = "dataset.toml"

    def hint(self, line: str) -> str:
        return f"put `{line}` in {self.file}"


def read_options(path: Path) -> DatasetOptions:
    try:
        given = Options.model_validate(tomllib.loads(read_text(path)) if path.exists() else {})
    except ValidationError as error:
        raise BadData(f"{path}: {one_line(error)}") from None
    except tomllib.TOMLDecodeError as error:
        raise BadData(f"{path} is not TOML: {error}") from None
    return DatasetOptions(**given.model_dump(), file=path.name)


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        row = error.object.count(b"\n", 0, error.start) + 1
        raise BadData(f"{path}, row {row}: the text is not UTF-8; save the file as UTF-8") from None


def quoted(cell: object) -> str:
    """For a message, cut short."""
    text = str(cell)
    return repr(text if len(text) <= LONGEST_QUOTE else text[: LONGEST_QUOTE - 3] + "...")


def note(message: str) -> None:
    """Say what was assumed."""
    logging.getLogger(__package__).warning("note: %s", message)
