"""The ways in which a query and its labels cross HTTP."""

from collections.abc import Callable
from typing import NamedTuple

import httpx
import orjson

from gmlaas_shared import codec
from gmlaas_shared.query import Query


class Wire(NamedTuple):
    request: Callable[[Query], tuple[bytes, dict[str, str]]]  # body and headers
    labels: Callable[[httpx.Response], list[int]]


def _json_request(query: Query) -> tuple[bytes, dict[str, str]]:
    body = orjson.dumps(query.arrays(), option=orjson.OPT_SERIALIZE_NUMPY)
    return body, {"content-type": "application/json"}


def _binary_request(query: Query) -> tuple[bytes, dict[str, str]]:
    tensors = query.arrays()
    return codec.encode({"parameters": {"binary_data_output": True}}, "inputs", tensors, tensors)


def _binary_labels(response: httpx.Response) -> list[int]:
    _, outputs = codec.decode(response.content, response.headers[codec.HEADER_LENGTH], "outputs")
    return list(outputs["labels"])


JSON = Wire(_json_request, lambda response: response.json()["labels"])
BINARY = Wire(_binary_request, _binary_labels)
