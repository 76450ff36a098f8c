"""An .npz file: PyG's tensors by their usual names, or the sparse matrices of gnn-benchmark."""

import zlib
from pathlib import Path
from typing import Any, BinaryIO
from zipfile import BadZipFile

import numpy as np
import polars as pl
import torch
from numpy.typing import NDArray
from torch import Tensor

from gmlaas_shared.card import Task
from gmlaas_shared.datasets.dataset import UNLABELLED, Dataset
from gmlaas_shared.datasets.files.assembly import assemble, tidy_edges, weightless
from gmlaas_shared.datasets.files.formats import Source
from gmlaas_shared.datasets.files.giveaways import refuse_label_copies
from gmlaas_shared.datasets.files.labels import Labels, labels_of, missing_among, unlabelled
from gmlaas_shared.datasets.files.options import DatasetOptions, note
from gmlaas_shared.datasets.files.splits import NO_PART
from gmlaas_shared.datasets.files.table import as_text, first
from gmlaas_shared.errors import BadData
from gmlaas_shared.graphs.tensors import Graph

Array = NDArray[Any]
PARTS = (("train",), ("val", "valid"), ("test",))


class Arrays:
    """The file's arrays, each read when asked for. Pickles are never loaded."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        try:
            self._file = np.lib.npyio.NpzFile(file, allow_pickle=False)
        except BadZipFile:
            raise BadData(f"{path} is not an .npz file, or is cut short") from None
        self.path, self.unread = path, list(self._file.files)

    def error(self, key: str, cause: str) -> BadData:
        return BadData(f"{self.path}, array {key!r}: {cause}")

    def key(self, *names: str) -> str | None:
        if len(found := [name for name in names if name in self._file]) > 1:
            raise BadData(f"{self.path} has both {found[0]!r} and {found[1]!r}: keep one")
        return next(iter(found), None)

    def read(self, key: str, kinds: str = "biuf") -> Array:
        try:
            array: Array = self._file[key]
        except (KeyError, ValueError, BadZipFile, zlib.error, EOFError) as error:
            pickled = "it holds Python objects, which are never unpickled; save numbers or dtype=str"
            raise self.error(key, pickled if "pickle" in str(error) else f"cannot be read: {error}") from None
        if array.dtype.kind not in kinds:
            raise self.error(key, f"it holds {array.dtype}, not numbers")
        self.unread = [name for name in self.unread if name != key]
        return array

    def whole(self, key: str, below: int) -> Tensor:
        array = self.read(key)
        wrong = (array < 0) | (array >= below) | (array % 1 != 0)
        self.refuse(key, array, wrong, f"not from 0 to {below - 1}")
        return torch.from_numpy(array.astype(np.int64))

    def text(self, key: str, rows: int | None) -> pl.Series:
        array = self.read(key, "biufSU")
        if array.ndim == 2 and array.shape[1] > 1 and array.dtype.kind in "biuf":  # one-hot
            ones = (array == 1).sum(1)
            wrong = (ones > 1) | (ones != (array != 0).sum(1))
            self.refuse(key, ones, wrong, "classes: rows must be one-hot")
            array = np.where(ones, array.argmax(1), np.nan)
        if rows is not None and array.shape not in ((rows,), (rows, 1)):
            raise self.error(key, f"its shape is {array.shape}, where {rows:,} values are needed")
        return as_text(pl.Series(array.ravel().astype(str) if array.dtype.kind == "S" else array.ravel()))

    def sparse(self, name: str) -> Any:
        from scipy.sparse import csr_array

        if (key := self.key(f"{name}_data", f"{name}_matrix.data")) is None:
            return None
        *parts, shape = (self.read(key[:-4] + part) for part in ("data", "indices", "indptr", "shape"))
        try:
            (matrix := csr_array(tuple(parts), tuple(shape))).check_format()
        except (ValueError, TypeError) as error:
            raise self.error(key, f"this is not a CSR matrix: {error}") from None
        return matrix

    def refuse(self, key: str, array: Array, wrong: Array, cause: str) -> None:
        if wrong.any():
            at = [int(index) for index in np.unravel_index(wrong.argmax(), wrong.shape)]
            raise self.error(key, f"at {at} is {array[tuple(at)]}, {cause}")


def find(path: Path) -> Source | None:
    if not (path.is_file() and path.suffix.lower() == ".npz"):
        return None
    return Source(path.stem, {"arrays": path}, path.with_suffix(".dataset.toml"), read_npz)


def read_npz(name: str, files: dict[str, Path], options: DatasetOptions, task: Task | None) -> Dataset:
    path = files["arrays"]
    with path.open("rb") as file:
        arrays = Arrays(path, file)
        x = _features(arrays)
        edges = _edges(arrays, len(x), options)
        batch = _batch(arrays, edges, len(x)) if task in (None, "graph") else None
        rows = len(x) if batch is None else int(batch.max()) + 1
        labels, parts, ids = _labels(arrays, rows, options), _parts(arrays, rows), _ids(arrays, rows)
    if arrays.unread:
        note(f"{path}: {', '.join(map(repr, arrays.unread))} not read")
    if task != "link":
        refuse_label_copies(x, labels.y, batch, path, options)
    graph = Graph(x, tidy_edges(edges, len(x), path, options), batch=batch)
    return assemble(name, graph, labels, path=path, options=options, parts=parts, ids=ids)


def _features(arrays: Arrays) -> Tensor:
    if key := arrays.key("x", "features", "node_features", "node_feat", "attr_matrix"):
        x = arrays.read(key)
    elif (sparse := arrays.sparse("attr")) is not None:
        key, x = "attr_data", sparse.astype(np.float32).toarray()
    else:
        raise BadData(f"{arrays.path} has no array 'x' of features; it has {', '.join(arrays.unread)}")
    if x.ndim not in (1, 2) or not x.size:
        raise arrays.error(key, f"its shape is {x.shape}, not (nodes, features)")
    with np.errstate(over="ignore"):
        values = np.ascontiguousarray(x.reshape(len(x), -1), np.float32)
    arrays.refuse(key, x, ~np.isfinite(values).reshape(x.shape), "not a finite 32-bit number")
    return torch.from_numpy(values)


def _edges(arrays: Arrays, nodes: int, options: DatasetOptions) -> Tensor:
    if key := arrays.key("edge_index", "edges"):
        edges = arrays.whole(key, nodes)
        if edges.ndim != 2 or 2 not in edges.shape:
            raise arrays.error(key, f"its shape is {tuple(edges.shape)}, not (2, edges)")
        in_rows = len(edges) != 2 or (key, edges.shape[1]) == ("edges", 2)
        return _without_weightless(arrays, edges.T if in_rows else edges, options)
    if (adjacency := arrays.sparse("adj")) is None:
        raise BadData(f"{arrays.path} has no array 'edge_index'; it also has {', '.join(arrays.unread)}")
    if adjacency.shape != (nodes, nodes):
        raise arrays.error("adj_shape", f"it is {adjacency.shape}, but there are {nodes:,} nodes")
    if not np.isin(adjacency.data, (0, 1)).all():
        note(f"{arrays.path}: the edge weights are not read: every entry but 0 is an edge")
    return torch.from_numpy(np.stack(adjacency.nonzero()).astype(np.int64))


def _without_weightless(arrays: Arrays, edges: Tensor, options: DatasetOptions) -> Tensor:
    key = arrays.key("edge_weight", "edge_weights")
    if key is None or key in options.ignore:
        return edges
    weights = arrays.read(key).ravel()
    if len(weights) != edges.shape[1]:
        raise arrays.error(key, f"it has {len(weights):,} values, where {edges.shape[1]:,} are needed")
    note(f"{arrays.path}: {key!r} is read only for its zeros: edges have no weights")
    return edges[:, torch.from_numpy(~weightless(weights, key, arrays.path, options))]


def _batch(arrays: Arrays, edges: Tensor, nodes: int) -> Tensor | None:
    if arrays.key("batch") is None:
        return None
    batch = arrays.whole("batch", nodes)
    if batch.shape != (nodes,) or not batch.bincount().all():
        raise arrays.error("batch", f"it must give each of {nodes:,} nodes a graph, from 0 without gaps")
    if len(crossing := (batch[edges[0]] != batch[edges[1]]).nonzero()):
        raise arrays.error("batch", f"edge {int(crossing[0])} joins two graphs")
    return batch


def _labels(arrays: Arrays, rows: int, options: DatasetOptions) -> Labels:
    if (key := arrays.key("y", "labels", "label", "node_labels")) is None:
        return unlabelled(rows)
    text = arrays.text(key, rows)
    from_zero = (text == "0").any()  # classes that count from 0 leave -1 for none
    y, names = labels_of(text, f"{arrays.path}, array {key!r}", options, "no label" if from_zero else None)
    if arrays.key("class_names") and all(map(str.isdecimal, names)):
        given = tuple(arrays.text("class_names", None).fill_null(""))
        if len(set(given)) != len(given) or any(int(name) >= len(given) for name in names):
            raise arrays.error("class_names", f"it must have a different name for each class of {key!r}")
        missing = missing_among(list(given), f"{arrays.path}, array 'class_names'", options, "class")
        kept = tuple(name for name in given if name not in missing)
        numbers = [kept.index(given[int(name)]) if given[int(name)] in kept else UNLABELLED for name in names]
        return Labels(torch.tensor([*numbers, UNLABELLED])[y], kept)
    return Labels(y, names)


def _parts(arrays: Arrays, rows: int) -> Tensor | None:
    parts, found = torch.full((rows,), NO_PART), False
    for part, words in enumerate(PARTS):
        forms = ("{}_mask", "{}_masks", "{}_idx", "{}_index", "idx_{}")
        if (key := arrays.key(*(form.format(word) for form in forms for word in words))) is None:
            continue
        if "mask" not in key and arrays.read(key).dtype != bool:
            members = arrays.whole(key, rows).flatten()
        else:
            mask = arrays.whole(key, 2)
            if mask.ndim == 2:  # several splits, of which this is the first
                mask = mask[:, 0] if len(mask) == rows else mask[0]
            if mask.shape != (rows,):
                raise arrays.error(key, f"it has {mask.numel():,} values, where {rows:,} are needed")
            members = mask.nonzero().flatten()
        if len(twice := members[parts[members] != NO_PART]):
            raise arrays.error(key, f"row {int(twice[0])} is in two parts of the split")
        parts[members], found = part, True
    return parts if found else None


def _ids(arrays: Arrays, rows: int) -> tuple[str, ...]:
    if (key := arrays.key("ids", "node_ids", "node_names")) is None:
        return ()
    ids = arrays.text(key, rows)
    if (at := first(~ids.is_first_distinct() | ids.is_null())) is not None:
        raise arrays.error(key, f"at [{at}] is an empty or duplicate id, {ids[at]!r}")
    return tuple(ids)
