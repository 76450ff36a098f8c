"""A user's own files as a dataset. They are only ever read, and the readers load on first use."""

import hashlib
from pathlib import Path
from typing import Literal, NamedTuple

from gmlaas_shared.card import Task
from gmlaas_shared.datasets.dataset import Dataset
from gmlaas_shared.datasets.files.options import read_options
from gmlaas_shared.errors import GmlaasError

TABLES = ("nodes", "edges", "graphs")
SUFFIXES = (".csv", ".tsv", ".parquet")


class Source(NamedTuple):
    name: str
    layout: Literal["tables", "npz", "tu"]
    files: dict[str, Path]  # by what each holds
    options: Path  # which need not exist

    def load(self, task: Task | None) -> Dataset:
        from gmlaas_shared.datasets.files import npz, tables, tu

        read = {"tables": tables.read_tables, "npz": npz.read_npz, "tu": tu.read_tu}[self.layout]
        return read(self.name, self.files, read_options(self.options), task)


def find_source(path: Path) -> Source | None:
    """The dataset at this path, if it holds one."""
    if path.is_file() and path.suffix.lower() == ".npz":
        return Source(path.stem, "npz", {"arrays": path}, path.with_suffix(".dataset.toml"))
    if not path.is_dir():
        return None
    options = path / "dataset.toml"
    if tables := _tables(path):
        return Source(path.resolve().name, "tables", tables, options)
    if found := sorted(path.glob("*_A.txt")) or sorted(path.glob("raw/*_A.txt")):
        if len(found) > 1:
            raise GmlaasError(f"{path} holds both {found[0].name} and {found[1].name}: give each a folder")
        name = found[0].name.removesuffix("_A.txt")
        files = [file for file in found[0].parent.glob("*.txt") if file.stem.startswith(f"{name}_")]
        return Source(name, "tu", {file.stem.removeprefix(f"{name}_"): file for file in files}, options)
    return None


def revision(source: str | Path) -> str:
    """A hash that changes with a dataset's files, for whatever caches by its path. A name has none."""
    if (found := find_source(Path(source))) is None:
        return ""
    sums = hashlib.sha256()
    for path in filter(Path.is_file, [*sorted(found.files.values()), found.options]):
        with path.open("rb") as file:
            sums.update(hashlib.file_digest(file, "sha256").digest())
    return sums.hexdigest()


def _tables(folder: Path) -> dict[str, Path]:
    tables: dict[str, Path] = {}
    for file in sorted(folder.iterdir()):
        known = (kind := file.stem.lower()) in TABLES and file.suffix.lower() in SUFFIXES
        if known and (first := tables.setdefault(kind, file)) != file:
            raise GmlaasError(f"{folder} holds both {first.name} and {file.name}: keep one")
    return tables
