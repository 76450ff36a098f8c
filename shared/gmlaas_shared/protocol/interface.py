"""How one model on an Open Inference Protocol server is asked. The attack client and the gateway share it."""

import re
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

import numpy as np
from pydantic import BaseModel, ValidationError

from gmlaas_shared.errors import BadSetting, one_line
from gmlaas_shared.protocol import codec
from gmlaas_shared.protocol.address import checked_url
from gmlaas_shared.protocol.connection import Connection
from gmlaas_shared.protocol.inputs import Input
from gmlaas_shared.query import Query

BYTES_PER_SCORE = 64  # of an answer, at most: room for indented JSON
MODEL_PATH = re.compile(r"(.+?[^/])/v2(?:/models/([^/]+(?:/versions/[^/]+)?)(?:/infer)?)?/?")


class Interface(BaseModel, frozen=True):
    model: str  # its name, or NAME/versions/N
    binary: bool  # whether the server takes tensors raw
    inputs: dict[str, Input]  # by the field of a query that each takes

    @property
    def path(self) -> str:
        return f"{model_path(self.model)}/infer"

    def request(self, query: Query, output: str | None = None) -> tuple[bytes, dict[str, str]]:
        """The body and headers. It asks for every output, unless one is named."""
        # Other servers have no optional inputs, so a graph always comes with its edges.
        arrays = query.arrays() | ({} if query.x is None else {"edge_index": query.edges})
        if "batch" in self.inputs and query.batch is None:  # a node model may take it, for GraphNorm
            arrays["batch"] = np.zeros(query.node_count, np.int64)
        tensors = {
            taker.name: taker.fitted(field, array)
            for field, array in arrays.items()
            if (taker := self.inputs.get(field))
        }
        head: dict[str, Any] = {"parameters": {"binary_data_output": True}} if self.binary else {}
        if output is not None:
            head["outputs"] = [{"name": output} | ({"parameters": {"binary_data": True}} if head else {})]
        return codec.encode(head, "inputs", tensors, tensors if self.binary else ())


class Metadata(BaseModel, frozen=True):
    """A server may list no tensors. Outputs are listed as inputs are."""

    inputs: list[Input] | None = None
    outputs: list[Input] | None = None


class Location(NamedTuple):
    url: str  # of the server
    model: str | None  # as in `Interface`


def locate(url: str, model: str | None) -> Location:
    """From the server's URL, or from the model's own, which ends in /v2/models/NAME[/versions/N][/infer]."""
    checked_url(url)
    if not (match := MODEL_PATH.fullmatch(url)):
        return Location(url, model)
    within = match[2] and unquote(match[2])
    if model and within and model not in (within, model_name(within)):
        raise BadSetting("the URL and --model name different models")
    return Location(match[1], within or model)


def model_name(model: str) -> str:
    """Without its version."""
    return model.partition("/versions/")[0]


def model_path(model: str) -> str:
    return "/v2/models/" + "/versions/".join(quote(part, safe="") for part in model.split("/versions/", 1))


def takes_binary(connection: Connection) -> bool:
    document = connection.optional("/v2").document
    if not isinstance(document, dict | None):
        raise connection.fault("does not speak the Open Inference Protocol")
    extensions = document and document.get("extensions")
    return isinstance(extensions, list) and "binary_tensor_data" in extensions


def read_metadata(connection: Connection, model: str, *, required: bool) -> Metadata:
    """Unless it is `required`, a gateway may hide it, and pass on nothing but inference."""
    path = model_path(model)
    document = connection.json("GET", path) if required else connection.optional(path).document
    try:
        return Metadata.model_validate(document or {})
    except ValidationError as error:
        raise connection.fault(f"sent malformed metadata: {one_line(error)}") from None


def reply_room(rows: int, classes: int) -> int:
    """The bytes by which an answer may be longer than other replies."""
    return BYTES_PER_SCORE * rows * (classes + 1)
