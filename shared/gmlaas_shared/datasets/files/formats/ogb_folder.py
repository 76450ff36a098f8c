"""A dataset of the Open Graph Benchmark (Hu et al. 2020), as its `raw` and `split` folders hold it.

The `ogb` package is not used: it needs the dataset's name in its own catalogue, writes into the folder, and
unpickles the splits of link datasets.
"""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import polars as pl
import torch

from gmlaas_shared.card import Task
from gmlaas_shared.datasets.dataset import Dataset, distinct_edges
from gmlaas_shared.datasets.files.array_dataset import from_arrays
from gmlaas_shared.datasets.files.arrays import Array, Arrays, open_npz
from gmlaas_shared.datasets.files.formats import Source
from gmlaas_shared.datasets.files.options import DatasetOptions, note, some
from gmlaas_shared.datasets.files.saved import as_array, load_saved
from gmlaas_shared.datasets.files.splits import TEST, TRAIN, VAL, split_of
from gmlaas_shared.datasets.files.text import read_text
from gmlaas_shared.datasets.links import link_dataset
from gmlaas_shared.datasets.wholegraphs import degree_features
from gmlaas_shared.errors import BadData

SIGNS = ("num-node-list.csv*", "num-node-dict.csv*", "node-feat.csv*", "edge.csv*", "data.npz")
# The array that each file holds.
ARRAYS = {
    **{"node-feat": "x", "node-label": "y", "graph-label": "y", "edge": "edge_index"},
    **{"edge-feat": "edge_attr", "edge_weight": "edge_weight", "edge_reltype": "edge_type"},
    **{"num-node-list": "num_nodes", "num-edge-list": "num_edges"},
}
# Large sets keep their arrays in .npz files.
BINARY = {
    **{"node_feat": "x", "node_label": "y", "graph_label": "y", "edge_index": "edge_index"},
    **{"edge_feat": "edge_attr", "num_nodes_list": "num_nodes", "num_edges_list": "num_edges"},
}


def find(path: Path) -> Source | None:
    root = path.resolve().parent if path.resolve().name == "raw" else path
    if not any(any(root.glob(f"raw/{sign}")) for sign in SIGNS):
        return None
    found = sorted([*root.glob("raw/*.*"), *root.glob("split/*/*.*")])
    files = {file.relative_to(root).as_posix().partition(".")[0].removeprefix("raw/"): file for file in found}
    return Source(root.resolve().name, files, path / "dataset.toml", read_ogb)


def read_ogb(name: str, files: dict[str, Path], options: DatasetOptions, task: Task | None) -> Dataset:
    root = next(iter(files.values())).parent.parent
    if {"num-node-dict", "triplet-type-list", "edge_index_dict"} & files.keys():
        raise BadData(f"{root} holds a heterogeneous graph, and those are not supported")
    stored, split = _raw(files, root), _split(files, root, options)
    if unread := [
        file.name for stem, file in files.items() if stem not in (*ARRAYS, "data") and "/" not in stem
    ]:
        note(f"{root}: {some(unread)} not read")
    nodes, edges = stored["num_nodes"].ravel(), stored.pop("num_edges").ravel()
    if len(nodes) != len(edges) or edges.sum() != len(stored["edge_index"]):
        raise BadData(f"{root}: num-edge-list does not count the edges of each graph in raw/edge")
    if "x" in stored and len(stored["x"]) != stored.pop("num_nodes").sum():
        raise BadData(f"{root}: num-node-list does not count the {len(stored['x']):,} rows of raw/node-feat")
    rows = len(nodes) if "graph-label" in files else nodes.sum()
    if "y" in stored and np.isnan(stored["y"][rows:]).all():  # blank lines after the last row
        stored["y"] = stored["y"][:rows]
    stored["edge_index"] = stored["edge_index"].T + (nodes.cumsum() - nodes).repeat(edges)
    if "graph-label" in files or (len(nodes) > 1 and "y" not in stored):
        stored["batch"] = np.arange(len(nodes)).repeat(nodes)
    of_links = "y" not in stored and "batch" not in stored and bool(split)
    if not of_links:
        stored |= {f"{part}_idx": rows for part, rows in split.items()}
    data = from_arrays(name, Arrays(root, stored), options, task, coded="batch" in stored)
    if not of_links or task not in (None, "link"):
        return data
    data = _with_held_out_links(data, split, root)
    return data if "x" in stored else data.with_fields(x=degree_features(data.edge_index, len(data.x)))


def _raw(files: dict[str, Path], root: Path) -> dict[str, Array]:
    """With an edge in each row."""
    stored = {}
    for stem, file in files.items():
        if file.suffix == ".npz":
            with open_npz(file) as arrays:
                for own in filter(arrays.key, BINARY):
                    stored[BINARY[own]] = arrays.read(own).T if own == "edge_index" else arrays.read(own)
        elif stem in ARRAYS:
            stored[ARRAYS[stem]] = _numbers(file)
    for stem in ("edge", "num-node-list", "num-edge-list"):
        if ARRAYS[stem] not in stored:
            raise BadData(f"{root} looks like an OGB folder, but has no raw/{stem}.csv.gz")
    return stored


def _split(files: dict[str, Path], root: Path, options: DatasetOptions) -> dict[str, Array]:
    """For train, valid and test, their rows, or their edges."""
    names = sorted({Path(stem).parent.name for stem in files if "/" in stem})
    if options.split not in (None, *names) or (options.split is None and len(names) > 1):
        hint = options.hint(f'split = "{names[0] if names else "NAME"}"')
        raise BadData(f"{root} has these splits: {some(names) or 'none'}; to choose one, {hint}")
    chosen = f"split/{options.split or next(iter(names), '')}/"
    found = {
        Path(stem).name: load_saved(file, "save it as a .csv file")
        if file.suffix == ".pt"
        else _numbers(file)
        for stem, file in files.items()
        if stem.startswith(chosen)
    }
    found = found.get("split_dict", found)
    return {part: _members(found[part], root) for part in ("train", "valid", "test") if part in found}


def _members(saved: object, root: Path) -> Array:
    if isinstance(saved, Mapping):
        for keys in (["edge"], ["source_node", "target_node"], ["head", "tail"]):
            if all(key in saved for key in keys):
                return np.column_stack([_members(saved[key], root) for key in keys])
    if (array := saved if isinstance(saved, np.ndarray) else as_array(saved)) is None:
        raise BadData(f"{root}: a part of its split holds neither rows nor edges")
    return array


def _with_held_out_links(data: Dataset, split: dict[str, Array], root: Path) -> Dataset:
    """`raw` has only the training edges. A held-out pair that it joins too stays one of those."""
    arrays, nodes = Arrays(root / "split", split), len(data.x)
    held = {
        part: arrays.whole(key, nodes).T for part, key in ((VAL, "valid"), (TEST, "test")) if key in split
    }
    both = distinct_edges(torch.cat([data.edge_index, *held.values()], 1), nodes)
    links = both[:, both[0] < both[1]]
    parts = torch.empty(links.shape[1], dtype=torch.int64)
    for part, pairs in (*held.items(), (TRAIN, data.edge_index)):
        low, high = pairs.sort(0).values
        parts[torch.isin(links[0] * nodes + links[1], low * nodes + high)] = part
    note(f"{root}: non-edges are drawn at random, and those of its split are not read")
    return link_dataset(data, split_of(parts, torch.ones_like(parts, dtype=torch.bool), str(root)), links)


def _numbers(path: Path) -> Array:
    """Whole numbers stay so, unless one is missing."""
    text = read_text(path)
    if "label" not in path.name:  # where a blank line is a missing one
        text = text.rstrip()
    try:
        frame = pl.read_csv(text.encode(), has_header=False, infer_schema_length=None)
        texts = pl.col(pl.String)  # a column that is empty throughout, or has nan
        return frame.with_columns(texts.str.strip_chars().replace("", None).cast(pl.Float64)).to_numpy()
    except pl.exceptions.PolarsError as error:
        raise BadData(f"{path} is not a table of numbers: {str(error).splitlines()[0][:100]}") from None
