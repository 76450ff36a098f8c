"""The datasets known by name. All but `digits` live under GMLAAS_DATA, and download when missing."""

import os
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock

from gmlaas_shared.card import Task
from gmlaas_shared.datasets.dataset import Dataset, distinct_edges, random_split
from gmlaas_shared.datasets.downloads import fetch_archive, fetch_files
from gmlaas_shared.datasets.files.formats import FORMATS, find_source
from gmlaas_shared.datasets.files.options import DatasetOptions
from gmlaas_shared.datasets.wholegraphs import pixel_graphs
from gmlaas_shared.errors import BadData, GmlaasError
from gmlaas_shared.graphs.tensors import Graph

ARXIV_URL = "https://snap.stanford.edu/ogb/data/nodeproppred/arxiv.zip"
TU_URL = "https://www.chrsmrrs.com/graphkerneldatasets"


def data_root() -> Path:
    return Path(os.environ.get("GMLAAS_DATA") or "~/.cache/gmlaas").expanduser()


def is_named(wanted: str) -> bool:
    return wanted.lower() in ("digits", *map(str.lower, LOADERS))


def load_named(wanted: str, task: Task | None) -> Dataset:
    if wanted.lower() == "digits":
        return _digits(task)
    name = next((name for name in LOADERS if name.lower() == wanted.lower()), None)
    if name is None:
        formats, known = ", ".join(FORMATS.values()), ", ".join(["digits", *LOADERS])
        raise BadData(
            f"no dataset {wanted!r}, and no such path: give {formats}, a victim's folder or one of {known}"
        )
    root = data_root()
    try:
        root.mkdir(parents=True, exist_ok=True)
        # PyG writes its processed files in place, so two first loads must not overlap.
        with FileLock(root / f".{name}.lock"), redirect_stdout(sys.stderr):
            return LOADERS[name](root, name)
    except Exception as error:  # downloads, archives and PyG's parsers raise all kinds
        kind = "" if isinstance(error, GmlaasError) else f"{type(error).__name__}: "
        cause = " ".join(f"{kind}{error}".split())
        raise BadData(f"cannot load or download {name} under {root} (GMLAAS_DATA): {cause}") from None


def _digits(task: Task | None) -> Dataset:
    """scikit-learn's handwritten digits (Alpaydin and Kaynak), each joined to its five nearest neighbours.

    For the graph task, each is a graph of its own.
    """
    from sklearn.datasets import load_digits

    pixels, labels = load_digits(return_X_y=True)
    x, y = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(labels)
    if task == "graph":
        return pixel_graphs(x.view(-1, 8, 8), y, "digits")
    # Squared distances are exact in float32 and the sort is stable, so ties fall alike on every machine.
    squares = x.square().sum(1)
    distances = (squares[:, None] + squares - 2 * x @ x.T).fill_diagonal_(torch.inf)
    nearest = distances.argsort(dim=1, stable=True)[:, :5]
    edges = torch.stack([torch.arange(len(x)).repeat_interleave(5), nearest.flatten()])
    train, val, test = random_split(len(x), 0.1, 0.1)
    return Dataset("digits", 10, Graph(x, distinct_edges(edges, len(x))), y, train, val, test)


def _from_pyg(loader: str, root: Path, name: str) -> Dataset:
    from torch_geometric import datasets

    source = getattr(datasets, loader)
    # PyG's own downloads check nothing. It makes none when every raw file is there.
    fetch_files(root, *_raw_files(loader, name, source.url))
    dataset = source(str(root / name)) if loader == "Actor" else source(str(root), name)
    graph = dataset[0]
    if "train_mask" in graph:  # where there are ten public splits, the first
        masks = [graph[f"{part}_mask"].view(graph.num_nodes, -1)[:, 0] for part in ("train", "val", "test")]
        split = [mask.nonzero().flatten() for mask in masks]
    else:
        split = random_split(graph.num_nodes, 0.1, 0.1)
    return Dataset(name, dataset.num_classes, Graph(graph.x, graph.edge_index), graph.y, *split)


def _raw_files(loader: str, name: str, site: str) -> tuple[str, dict[str, str]]:
    """The folder in which this PyG loader looks, and the URL of each file that it needs."""
    folder, site = f"{name}/raw", site.rstrip("/")
    if loader == "Planetoid":
        parts = ["x", "tx", "allx", "y", "ty", "ally", "graph", "test.index"]
        paths = [f"ind.{name.lower()}.{part}" for part in parts]
    elif loader == "Amazon":
        paths = [f"amazon_electronics_{name.lower()}.npz"]
    else:
        folder, stem = (folder, "film") if loader == "Actor" else (folder.lower(), name.lower())
        paths = [f"new_data/{stem}/out1_{part}.txt" for part in ("node_feature_label", "graph_edges")]
        paths += [f"splits/{stem}_split_0.6_0.2_{split}.npz" for split in range(10)]
    return folder, {Path(path).name: f"{site}/{path}" for path in paths}


def _arxiv(root: Path, name: str) -> Dataset:
    """ogbn-arxiv (Hu et al. 2020) in the layout of the `ogb` package, with citations made undirected."""
    folder = root / "ogbn_arxiv"
    if not folder.exists():
        fetch_archive(root, folder.name, ARXIV_URL)

    def read(file: str, dtype: type = np.int64) -> torch.Tensor:
        return torch.from_numpy(np.loadtxt(folder / f"{file}.csv.gz", dtype, delimiter=",", ndmin=2))

    x, y = read("raw/node-feat", np.float32), read("raw/node-label").flatten()
    train, val, test = (read(f"split/time/{part}").flatten() for part in ("train", "valid", "test"))
    edges = distinct_edges(read("raw/edge").T, len(x))
    return Dataset(name, int(y.max()) + 1, Graph(x, edges), y, train, val, test)


def _tu(root: Path, name: str) -> Dataset:
    """A set of the TU collection (Morris et al. 2020), with one-hot node labels and no other attributes."""
    if not (folder := root / name / "raw").exists():
        if name == "COLLAB_1000":
            raise BadData(f"it is published nowhere, so put its TU files in {name}/raw")
        fetch_archive(root, f"{name}/raw", f"{TU_URL}/{name}.zip")
    if (source := find_source(folder)) is None:
        raise FileNotFoundError(folder / f"{name}_A.txt")
    options = DatasetOptions(directed=True, node_attributes=False, features=[])
    data = source.read(name, source.files, options, "graph")
    return replace(data, class_names=(), ids=())


LOADERS: dict[str, Callable[[Path, str], Dataset]] = {
    **dict.fromkeys(["Cora", "CiteSeer", "PubMed"], partial(_from_pyg, "Planetoid")),
    **dict.fromkeys(["Computers", "Photo"], partial(_from_pyg, "Amazon")),
    **dict.fromkeys(["Texas", "Cornell", "Wisconsin"], partial(_from_pyg, "WebKB")),
    "Actor": partial(_from_pyg, "Actor"),
    "ogbn-arxiv": _arxiv,
    **dict.fromkeys(["MUTAG", "PTC_MR", "NCI1", "NCI109", "Mutagenicity", "AIDS"], _tu),
    **dict.fromkeys(["ENZYMES", "PROTEINS", "IMDB-BINARY", "COLLAB", "COLLAB_1000"], _tu),
}
