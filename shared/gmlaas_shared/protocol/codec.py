"""Tensors on the wire: plain JSON lists, and the Open Inference Protocol with binary tensors."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from gmlaas_shared.errors import Invalid
from gmlaas_shared.protocol.jsontext import Body, parse_object, to_array

Tensor = NDArray[Any]

HEADER_LENGTH = "inference-header-content-length"
DTYPES: dict[str, np.dtype[Any]] = {
    **{f"FP{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    **{f"INT{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"UINT{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
}
DATATYPES = {dtype: datatype for datatype, dtype in DTYPES.items()}


def from_lists(name: str, data: object, datatype: str, most: int | None = None) -> Tensor:
    return to_array(name, data, DTYPES[datatype], most)


def encode(
    document: Mapping[str, Any], section: str, tensors: Mapping[str, Tensor], binary: Collection[str]
) -> tuple[bytes, dict[str, str]]:
    """The body and headers of a message whose `section` lists `tensors`; those in `binary` go raw."""
    entries, blobs = [], []
    for name, tensor in tensors.items():
        flat = tensor.ravel()
        entry: dict[str, Any] = {"name": name, "datatype": DATATYPES[tensor.dtype], "shape": tensor.shape}
        if name in binary:
            entry["parameters"] = {"binary_data_size": flat.nbytes}
            blobs.append(flat.data)
        else:
            entry["data"] = flat
        entries.append(entry)
    head = orjson.dumps({**document, section: entries}, option=orjson.OPT_SERIALIZE_NUMPY)
    if not blobs:
        return head, {"content-type": "application/json"}
    head += b" " * (-len(head) % 8)  # so that the receiver finds the first tensor aligned
    headers = {"content-type": "application/octet-stream", HEADER_LENGTH: str(len(head))}
    return b"".join([head, *blobs]), headers


def decode(
    body: Body, header_length: str | None, section: str, most: Callable[[str], int] | None = None
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The JSON part of a message, and the tensors that its `section` lists.

    `most` gives, by a tensor's name, how many values it may have in JSON. Raw ones need no parsing.
    """
    offset = len(body) if header_length is None else _json_length(header_length, len(body))
    document = parse_object(body[:offset])
    entries = document.get(section)
    if not isinstance(entries, list):
        raise Invalid(f"the body must have a list of {section}")
    tensors: dict[str, Tensor] = {}
    for entry in entries:
        name, tensor = read_tensor(entry, memoryview(body)[offset:], most)
        if name in tensors:
            raise Invalid(f"{name} is given twice")
        tensors[name] = tensor
        if parameters(entry).get("binary_data_size") is not None:
            offset += tensor.nbytes
    if offset != len(body):
        raise Invalid(f"the body has {len(body) - offset} bytes more than its tensors' shapes account for")
    return document, tensors


def read_tensor(entry: Any, raw: Body, most: Callable[[str], int] | None = None) -> tuple[str, Tensor]:
    """One entry's name and tensor. If it is in binary, `raw` starts with its bytes."""
    name, datatype, shape = _describe(entry)
    count, size = math.prod(shape), parameters(entry).get("binary_data_size")
    if size is None:
        values = from_lists(f"the data of {name}", entry.get("data"), datatype, most and most(name))
        if values.size != count or (values.ndim > 1 and list(values.shape) != shape):
            raise Invalid(f"{name} has shape {shape}, but its data has shape {list(values.shape)}")
        return name, values.reshape(shape)
    needed = count * DTYPES[datatype].itemsize
    if size != needed:
        raise Invalid(f"{name} of shape {shape} takes {needed} bytes, not {size!r:.20}")
    if needed > len(raw):
        raise Invalid(f"the body is truncated: {name} lacks {needed - len(raw)} bytes")
    values = np.frombuffer(raw, DTYPES[datatype], count).reshape(shape)
    return name, values if values.flags.behaved else values.copy()  # aligned and writable


def parameters(entry: dict[str, Any]) -> dict[str, Any]:
    found = entry.get("parameters") or {}
    if not isinstance(found, dict):
        raise Invalid("parameters must be an object")
    return found


def _json_length(header: str, body_length: int) -> int:
    if not (header.isdecimal() and len(header) < 20):
        raise Invalid("Inference-Header-Content-Length must be a whole number")
    if int(header) > body_length:
        raise Invalid(f"the body is truncated: {body_length} bytes, with a JSON header of {header}")
    return int(header)


def _describe(entry: object) -> tuple[str, str, list[int]]:
    if not (isinstance(entry, dict) and isinstance(name := entry.get("name"), str) and len(name) <= 256):
        raise Invalid("each tensor must be an object with a name of at most 256 characters")
    datatype, shape = entry.get("datatype"), entry.get("shape")
    if not (isinstance(datatype, str) and datatype in DTYPES):
        raise Invalid(f"{name} has datatype {datatype!r:.20}, not one of {', '.join(DTYPES)}")
    if not (
        isinstance(shape, list) and len(shape) <= 2 and all(type(n) is int and 0 <= n < 2**31 for n in shape)
    ):
        raise Invalid(f"the shape of {name} must list at most two whole sizes, none negative")
    return name, datatype, shape
