"""A query as one run of bytes, the cheapest body that a server of opaque bytes can be given."""

import math
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

Arrays = Mapping[str, NDArray[Any]]

# The wide types come first, so that every array is aligned.
TYPES = {"edge_index": np.int64, "nodes": np.int64, "pairs": np.int64, "batch": np.int64, "x": np.float32}
SHAPES = struct.Struct(f"<{2 * len(TYPES)}q")  # two sizes for each, with -1 for an axis that it lacks


def pack(arrays: Arrays) -> bytes:
    shapes = [(*arrays[name].shape, -1)[:2] if name in arrays else (-1, -1) for name in TYPES]
    head = SHAPES.pack(*(size for shape in shapes for size in shape))
    return b"".join([head, *(arrays[name].tobytes() for name in TYPES if name in arrays)])


def unpack(body: bytes) -> Arrays:
    """Views of `body`, with no copy."""
    sizes, offset, arrays = SHAPES.unpack_from(body), SHAPES.size, {}
    for (name, dtype), rows, columns in zip(TYPES.items(), sizes[::2], sizes[1::2], strict=True):
        if rows >= 0:
            shape = (rows,) if columns < 0 else (rows, columns)
            arrays[name] = np.frombuffer(body, dtype, math.prod(shape), offset).reshape(shape)
            offset += arrays[name].nbytes
    return arrays
