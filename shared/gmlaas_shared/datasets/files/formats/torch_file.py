"""PyG data from `torch.save`: a `Data`, a dict of tensors, a list of either, or a processed dataset."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gmlaas_shared.card import Task
from gmlaas_shared.datasets.dataset import Dataset
from gmlaas_shared.datasets.files.array_dataset import FEATURES, LABELS, from_arrays
from gmlaas_shared.datasets.files.arrays import Array, Arrays
from gmlaas_shared.datasets.files.formats import Source
from gmlaas_shared.datasets.files.options import DatasetOptions
from gmlaas_shared.datasets.files.saved import Saved, as_array, load_saved
from gmlaas_shared.errors import BadData
from gmlaas_shared.graphs.base import EDGE_FIELDS

RESAVE = "save its tensors alone with `torch.save(data.to_dict(), 'graph.pt')`"
OTHER_KINDS = {"Hetero": "heterogeneous", "Temporal": "temporal"}
SPLIT_ROWS = re.compile(r"(train|val|valid|test)_(idx|index)|idx_(train|val|valid|test)")

Fields = dict[str, Array]


def find(path: Path) -> Source | None:
    if path.is_file() and path.suffix.lower() in (".pt", ".pth"):
        return Source(path.stem, {"tensors": path}, path.with_suffix(".dataset.toml"), read_torch)
    found = [file for file in path.glob("processed/*.pt") if file.stem not in ("pre_filter", "pre_transform")]
    if len(found) != 1:
        return None
    return Source(path.resolve().name, {"tensors": found[0]}, path / "dataset.toml", read_torch)


def read_torch(name: str, files: dict[str, Path], options: DatasetOptions, task: Task | None) -> Dataset:
    saved = load_saved(path := files["tensors"], RESAVE)
    # `InMemoryDataset` saves all graphs as one, then where each starts, and perhaps their class.
    if isinstance(saved, tuple) and len(saved) in (2, 3) and isinstance(saved[1], Mapping | None):
        graphs = _uncollated(_fields(saved[0], path), saved[1] or {})
    else:
        graphs = [_fields(each, path) for each in (saved if isinstance(saved, list | tuple) else [saved])]
    fields = graphs[0] if len(graphs) == 1 else _side_by_side(graphs, path)
    return from_arrays(name, Arrays(path, fields), options, task)


def _fields(saved: Any, path: Path) -> Fields:
    kind, content = type(saved).__name__.rpartition(".")[2], saved
    for step in ("_store", "_mapping"):  # since PyG 2, a `Data` keeps its fields two objects down
        content = _attributes(content)
        content = content.get(step, content)
    if "_global_store" in content:
        kind = "HeteroData"
    for start, word in OTHER_KINDS.items():
        if kind.startswith(start):
            raise BadData(f"{path} holds a {word} graph, and those are not supported")
    fields = {}
    for name, value in _attributes(content).items():
        if (array := _array(value)) is not None:
            fields[str(name).strip("_")] = array
        elif value is not None and name in (*FEATURES, *LABELS, *EDGE_FIELDS):
            raise BadData(f"{path}: {name!r} is no array of numbers or text; save it as one tensor")
    if not {"edge_index", "edges"} & fields.keys():
        raise BadData(f"{path} holds a {kind} with no tensor 'edge_index'; if it is a graph, {RESAVE}")
    fields.pop("ptr", None)
    if "x" in fields:
        fields.pop("num_nodes", None)
    return fields


def _attributes(saved: Any) -> Mapping[Any, Any]:
    content = saved.state if isinstance(saved, Saved) else saved
    return content if isinstance(content, Mapping) else {}


def _array(value: Any, depth: int = 2) -> Array | None:
    """A tensor, a NumPy or Python value, or lists of them of one shape."""
    if isinstance(value, int | float | str):
        return np.array(value)
    if not (depth and isinstance(value, list | tuple)):
        return as_array(value)
    items = [array for item in value if (array := _array(item, depth - 1)) is not None]
    if len(items) < len(value) or len({item.shape for item in items}) > 1:
        return None
    return np.array(items)


def _uncollated(fields: Fields, slices: Mapping[str, Any]) -> list[Fields]:
    starts = {name: array for name, each in slices.items() if (array := as_array(each)) is not None}
    if "edge_index" not in starts:
        return [fields]
    parts = {
        name: np.split(fields[name], starts[name][1:-1], axis=-1 if "index" in name else 0)
        for name in starts
        if name in fields
    }
    if "num_nodes" in fields:
        parts["num_nodes"] = list(fields["num_nodes"].ravel())
    return [dict(zip(parts, graph, strict=True)) for graph in zip(*parts.values(), strict=False)]


def _side_by_side(graphs: Sequence[Fields], path: Path) -> Fields:
    """Graphs with a label for each node become one graph of many parts."""
    if not graphs:
        raise BadData(f"{path} holds an empty list")
    if odd := [at for at, graph in enumerate(graphs) if graph.keys() != graphs[0].keys()]:
        raise BadData(f"{path}: graph {odd[0]} has {sorted(graphs[odd[0]])}, unlike graph 0")
    if "edge_index" not in graphs[0] or not {"x", "num_nodes"} & graphs[0].keys():
        raise BadData(f"{path}: each graph needs 'edge_index', and 'x' or 'num_nodes'")
    sizes = np.array([len(graph["x"]) if "x" in graph else int(graph["num_nodes"]) for graph in graphs])
    for at, graph in enumerate(graphs):
        if ((graph["edge_index"] < 0) | (graph["edge_index"] >= sizes[at])).any():
            raise BadData(f"{path}: an edge of graph {at} names a node that it does not have")
    labels = [np.atleast_1d(graph.get("y", 0)) for graph in graphs]
    of_nodes = "y" in graphs[0] and sizes.max() > 1 and list(map(len, labels)) == sizes.tolist()
    joined = {} if of_nodes else {"batch": np.arange(len(graphs)).repeat(sizes)}
    for name in graphs[0]:
        parts = [np.atleast_1d(graph[name]) for graph in graphs]
        if name == "edge_index" or (of_nodes and SPLIT_ROWS.fullmatch(name) and parts[0].dtype != bool):
            parts = [part + start for part, start in zip(parts, sizes.cumsum() - sizes, strict=True)]
        elif name == "y" and not of_nodes:
            parts = [part.reshape(1, -1) for part in parts]
        try:
            joined[name] = np.concatenate([part for part in parts if part.size] or parts, -("index" in name))
        except ValueError:
            raise BadData(f"{path}: {name!r} has different shapes in different graphs") from None
    return joined
