"""An .npz file: PyG's tensors by their usual names, or the sparse matrices of gnn-benchmark."""

from pathlib import Path

from gmlaas_shared.card import Task
from gmlaas_shared.datasets.dataset import Dataset
from gmlaas_shared.datasets.files.array_dataset import from_arrays
from gmlaas_shared.datasets.files.arrays import open_npz
from gmlaas_shared.datasets.files.formats import Source
from gmlaas_shared.datasets.files.options import DatasetOptions


def find(path: Path) -> Source | None:
    if not (path.is_file() and path.suffix.lower() == ".npz"):
        return None
    return Source(path.stem, {"arrays": path}, path.with_suffix(".dataset.toml"), read_npz)


def read_npz(name: str, files: dict[str, Path], options: DatasetOptions, task: Task | None) -> Dataset:
    with open_npz(files["arrays"]) as arrays:
        return from_arrays(name, arrays, options, task)
