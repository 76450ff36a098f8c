"""File formats. To add one, write its module here, with a function `find`, and a line in FORMATS.

`find(path)` gives a `Source` if the path holds that format, and else None. The source's reader parses the
files into a `Graph` and labels, and leaves the rules that all formats share to `assembly`.
"""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from gmlaas_shared.card import Task
from gmlaas_shared.datasets.dataset import Dataset
from gmlaas_shared.datasets.files.options import DatasetOptions, read_options

# Each module, in the order in which they are tried, and how a message asks the user for its format.
FORMATS = {
    "table_folder": "a folder with nodes.csv and edges.csv (or .parquet)",
    "npz_file": "an .npz file",
    "tu_folder": "a TU folder",
}


class Source(NamedTuple):
    """The files of one dataset."""

    name: str
    files: dict[str, Path]  # by what each holds
    options: Path  # its dataset.toml, which need not exist
    read: Callable[[str, dict[str, Path], DatasetOptions, Task | None], Dataset]

    def load(self, task: Task | None) -> Dataset:
        return self.read(self.name, self.files, read_options(self.options), task)
