"""An item that a tracing defense keeps of a key, and its form in the store."""

import struct
from typing import Any, NamedTuple, Self

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from gmlaas_shared.errors import BadFolder
from gmlaas_shared.graphs.base import FIELDS
from gmlaas_shared.query import Query

FORMAT = 1
HEADER = struct.Struct("<BdH")  # the format, when it was kept, and the length of the note
# Past these, a neighbourhood is cut short, and its answer only approximates the row's.
MAX_BYTES = 16_000
MAX_NODES = 1000
MAX_VALUES = 200_000  # features before zeros are left out
SPARSE = 0.4  # the share of non-zero features up to which storing their places pays


class Item(NamedTuple):
    note: bytes  # the defense's own
    query: Query  # the item is its first row
    kept_at: float | None = None  # Unix time. Version 0.1.0 did not store it.

    @property
    def is_hosted(self) -> bool:
        """Whether it is an id on the owner's graph, and so holds none of a client's features."""
        return self.query.x is None

    @classmethod
    def from_record(cls, record: bytes) -> Self:
        if record[0] != FORMAT:
            raise BadFolder(f"the store holds items in format {record[0]}, which needs a newer gmlaas")
        _, kept_at, length = HEADER.unpack_from(record)
        end = HEADER.size + length
        return cls(record[HEADER.size : end], _unpacked(record[end:]), kept_at)


def record_of(query: Query, row: int, hops: int, note: bytes, now: float) -> bytes:
    """A row's id, its graph, or the nodes within `hops` of its node or pair, nearest first."""
    return HEADER.pack(FORMAT, now, len(note)) + note + _excerpt(query, row, hops)


def _excerpt(query: Query, row: int, hops: int) -> bytes:
    if query.x is None:
        return _packed(query.neighbourhood(row, hops))
    edge_bytes = 4 + sum(field[:1].nbytes for field in query.edge_fields().values())
    nodes = min(MAX_NODES, max(2, MAX_VALUES // query.x.shape[1]))
    while True:
        excerpt = query.neighbourhood(row, hops, nodes, MAX_BYTES // 2 // edge_bytes)
        packed = _packed(excerpt)
        if len(packed) <= MAX_BYTES or excerpt.node_count <= 2:
            return packed
        nodes = max(2, int(0.9 * excerpt.node_count * MAX_BYTES / len(packed)))


def _packed(query: Query) -> bytes:
    """Without loss. Compressing would take longer than the rest of a small request."""
    arrays: dict[str, NDArray[Any]] = query.arrays()
    if query.x is not None:
        arrays.pop("targets", None)  # the row's node comes first
        arrays |= {name: ids.astype(np.uint16) for name, ids in arrays.items() if FIELDS[name].ids_of}
        places = np.flatnonzero(query.x != 0)
        if len(places) < SPARSE * query.x.size:
            shape = np.array(query.x.shape)
            arrays |= {"x": query.x.take(places), "places": places.astype(np.uint32), "shape": shape}
    return safetensors.numpy.save({name: np.ascontiguousarray(array) for name, array in arrays.items()})


def _unpacked(packed: bytes) -> Query:
    arrays = safetensors.numpy.load(packed)
    if "places" in arrays:
        x = np.zeros(arrays.pop("shape"), np.float32)
        x.put(arrays.pop("places"), arrays["x"])
        arrays["x"] = x
    ids = {name: arrays[name].astype(np.int64) for name in arrays if FIELDS[name].ids_of}
    return Query(**arrays | ids)
