"""A dataset of the Open Graph Benchmark (Hu et al. 2020), as its `raw` and `split` folders hold it.

The `ogb` package is not used: it needs the dataset's name in its own catalogue, writes into the folder, and
unpickles the splits of link datasets.
"""

from pathlib import Path

import numpy as np
import polars as pl

from gmlaas_shared.card import Task
from gmlaas_shared.datasets.dataset import Dataset
from gmlaas_shared.datasets.files.array_dataset import from_arrays
from gmlaas_shared.datasets.files.arrays import Array, Arrays
from gmlaas_shared.datasets.files.formats import Source
from gmlaas_shared.datasets.files.options import DatasetOptions
from gmlaas_shared.errors import BadData

ARRAYS = {"node-feat": "x", "edge-feat": "edge_attr", "node-label": "y", "graph-label": "y"}


def find(path: Path) -> Source | None:
    if not any(path.glob("raw/num-node-list.csv*")):
        return None
    found = sorted([*path.glob("raw/*.*"), *path.glob("split/*/*.*")])
    files = {file.relative_to(path).as_posix().partition(".")[0].removeprefix("raw/"): file for file in found}
    return Source(path.resolve().name, files, path / "dataset.toml", read_ogb)


def read_ogb(name: str, files: dict[str, Path], options: DatasetOptions, task: Task | None) -> Dataset:
    stored = {key: _numbers(files[stem]) for stem, key in ARRAYS.items() if stem in files}
    nodes, edges = (_numbers(files[f"num-{what}-list"]).ravel() for what in ("node", "edge"))
    stored["edge_index"] = _numbers(files["edge"]).T + (nodes.cumsum() - nodes).repeat(edges)
    if "graph-label" in files:
        stored["batch"] = np.arange(len(nodes)).repeat(nodes)
    for stem, file in files.items():
        if stem.startswith("split/"):
            stored[f"{Path(stem).name}_idx"] = _numbers(file)
    arrays = Arrays(files["edge"].parent.parent, stored)
    return from_arrays(name, arrays, options, task, coded="batch" in stored)


def _numbers(path: Path) -> Array:
    try:
        return pl.read_csv(path.read_bytes(), has_header=False, infer_schema_length=None).to_numpy()
    except pl.exceptions.PolarsError as error:
        raise BadData(f"{path} is not a table of numbers: {str(error).splitlines()[0]}") from None
