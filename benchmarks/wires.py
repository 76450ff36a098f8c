"""The ways in which a query and its labels cross the network."""

import base64
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import httpx
import numpy as np
import orjson

from benchmarks.apps.packing import pack
from gmlaas_shared.protocol import codec
from gmlaas_shared.query import INPUTS, Query

Message = tuple[bytes, dict[str, str]]  # body and headers


class Wire(NamedTuple):
    request: Callable[[Query], Message]
    labels: Callable[[httpx.Response, int], list[int]]  # given how many are due
    grpc: bool = False


def _json_request(query: Query) -> Message:
    body = orjson.dumps(query.arrays(), option=orjson.OPT_SERIALIZE_NUMPY)
    return body, {"content-type": "application/json"}


def _binary_request(query: Query) -> Message:
    tensors = query.arrays()
    return codec.encode({"parameters": {"binary_data_output": True}}, "inputs", tensors, tensors)


def _protocol_labels(response: httpx.Response, rows: int) -> list[int]:
    _, outputs = codec.decode(response.content, response.headers.get(codec.HEADER_LENGTH), "outputs")
    return list(outputs["labels"].ravel().tolist())


def _base64_request(query: Query) -> Message:
    text = base64.b64encode(pack(query.arrays())).decode()
    body = orjson.dumps({"inputs": [{"name": "query", "datatype": "BYTES", "shape": [1], "data": [text]}]})
    return body, {"content-type": "application/json"}


def _base64_labels(response: httpx.Response, rows: int) -> list[int]:
    return list(np.frombuffer(base64.b64decode(response.json()["outputs"][0]["data"][0]), np.int64).tolist())


def _last_labels(response: httpx.Response, rows: int) -> list[int]:
    """The labels end the reply: in a ModelInferResponse, raw contents are the last field."""
    return list(np.frombuffer(response.content[-8 * rows :], np.int64).tolist())


def _grpc_request(model: str, packed: bool, query: Query) -> Message:
    """A framed ModelInferRequest of the Open Inference Protocol, with raw contents."""
    arrays = query.arrays()
    if packed:
        blob = pack(arrays)
        tensors = [("query", "BYTES", (1,), len(blob).to_bytes(4, "little") + blob)]
    else:
        tensors = [(name, INPUTS[name], array.shape, array.tobytes()) for name, array in arrays.items()]
    message = _field(1, model.encode())
    for name, datatype, shape, raw in tensors:
        sizes = b"".join(map(_varint, shape))
        message += _field(5, _field(1, name.encode()) + _field(2, datatype.encode()) + _field(3, sizes))
        message += _field(7, raw)
    return b"\0" + len(message).to_bytes(4) + message, {"content-type": "application/grpc", "te": "trailers"}


def _field(number: int, content: bytes) -> bytes:
    return _varint(number << 3 | 2) + _varint(len(content)) + content


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)


def grpc(model: str, *, packed: bool) -> Wire:
    return Wire(partial(_grpc_request, model, packed), _last_labels, grpc=True)


JSON = Wire(_json_request, lambda response, rows: response.json()["labels"])
BINARY = Wire(_binary_request, _protocol_labels)
LISTS = Wire(lambda query: codec.encode({}, "inputs", query.arrays(), ()), _protocol_labels)
BASE64 = Wire(_base64_request, _base64_labels)
PACKED = Wire(
    lambda query: (pack(query.arrays()), {"content-type": "application/octet-stream"}), _last_labels
)
