"""File formats. To add one, write its module here, with a function `find`, and a line in FORMATS.

`find(path)` gives a `Source` if the path holds that format, and else None. The source's reader parses the
files into a `Graph` and labels, and leaves the rules that all formats share to `assembly`.
"""

import hashlib
import os
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from gmlaas_shared.card import Task
from gmlaas_shared.datasets.dataset import Dataset
from gmlaas_shared.datasets.files.options import DatasetOptions, read_options

# Each module, in the order in which they are tried, and how a message asks the user for its format.
FORMATS = {
    "table_folder": "a folder with nodes.csv and edges.csv or a dataset.toml",
    "npz_file": "an .npz file",
    "tu_folder": "a TU folder",
    "ogb_folder": "an OGB folder",
    "graphml_file": "a .graphml file",
    "torch_file": "PyG's tensors in a .pt file",
}


class Source(NamedTuple):
    """The files of one dataset."""

    name: str
    files: dict[str, Path]  # by what each holds
    options: Path  # its dataset.toml, which need not exist
    read: Callable[[str, dict[str, Path], DatasetOptions, Task | None], Dataset]

    def load(self, task: Task | None) -> Dataset:
        # A file's name may have bytes that the locale lacks, which could be neither stored nor printed.
        name = os.fsencode(self.name).decode(sys.getfilesystemencoding(), "backslashreplace")
        return self.read(name, self.files, read_options(self.options), task)


def find_source(path: Path) -> Source | None:
    """The dataset at this path, if it holds one."""
    if not path.exists():  # so that a dataset's name does not import the parsers
        return None
    for module in FORMATS:
        source: Source | None = import_module(f"{__name__}.{module}").find(path)
        if source:
            return source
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
