"""`/v2`: the Open Inference Protocol with its binary tensor extension."""

from functools import partial
from importlib.metadata import version
from typing import Any

import numpy as np
from fastapi import APIRouter, Request, Response

from gmlaas_server.http.routes import openapi
from gmlaas_server.http.routes.exchange import Encoder, Headers, Reply, bearer, respond
from gmlaas_server.service import Service
from gmlaas_shared.card import Card
from gmlaas_shared.errors import Invalid, TooLarge
from gmlaas_shared.outputs import output_kind
from gmlaas_shared.protocol import codec
from gmlaas_shared.protocol.jsontext import Body
from gmlaas_shared.query import INPUTS, Answer, Query, inputs_taken, most_values

VERSION = "1"  # the only one that a model has
OUTPUTS = {"labels": "INT64", "probs": "FP32", "values": "FP32"}


def router(service: Service) -> APIRouter:
    routes = APIRouter(prefix="/v2", tags=["Open Inference Protocol"])

    versioned = "/models/{name}/versions/" + VERSION

    @routes.post(f"{versioned}/infer", include_in_schema=False)
    @routes.post("/models/{name}/infer", openapi_extra=openapi.infer(service.cards))
    async def infer(request: Request) -> Response:
        """The same queries as `/v1`. With `Inference-Header-Content-Length`, tensors follow the JSON raw."""
        return await respond(service, request, decode)

    @routes.get("")
    async def server_metadata() -> dict[str, Any]:
        return {"name": "gmlaas", "version": version("gmlaas"), "extensions": ["binary_tensor_data"]}

    @routes.get("/health/live")
    async def live() -> dict[str, bool]:
        return {"live": True}

    @routes.get("/health/ready")
    async def ready() -> dict[str, bool]:
        """503 while the store could not make a charge."""
        await service.store.ping()
        return {"ready": True}

    @routes.get(f"{versioned}/ready", include_in_schema=False)
    @routes.get("/models/{name}/ready", openapi_extra=openapi.named(service.cards) | {"security": []})
    async def model_ready(request: Request) -> dict[str, Any]:
        return {"name": service.card(request.path_params["name"]).name, **await ready()}

    @routes.get(versioned, include_in_schema=False)
    @routes.get("/models/{name}", openapi_extra=openapi.named(service.cards))
    async def model_metadata(request: Request) -> dict[str, Any]:
        card = service.card(request.path_params["name"], await service.usage(bearer(request)))
        shapes = {
            "x": [-1, card.features],
            "edge_index": [2, -1],
            "edge_attr": [-1, card.edge_features],
            "pairs": [2, -1],
        }
        shapes |= {name: [-1, *output_kind(card).row_shape(name, card.classes)] for name in OUTPUTS}

        def describe(name: str, datatype: str) -> dict[str, Any]:
            return {"name": name, "datatype": datatype, "shape": shapes.get(name, [-1])}

        return {
            "name": card.name,
            "versions": [VERSION],
            "platform": "gmlaas",
            "inputs": [describe(name, INPUTS[name]) for name in inputs_taken(card)],
            "outputs": [
                describe(name, OUTPUTS[name]) for name in output_kind(card).output_names(card.output)
            ],
        }

    return routes


def decode(headers: Headers, body: Body, card: Card) -> tuple[Query, Encoder]:
    length = headers.get(codec.HEADER_LENGTH.encode())
    declared = None if length is None else length.decode("latin-1")
    document, tensors = codec.decode(body, declared, "inputs", partial(most_values, card))
    query = Query(**{name: _as_input(name, tensor, card) for name, tensor in tensors.items()})
    head = {"model_name": card.name}
    if "id" in document:
        if not isinstance(document["id"], str):
            raise Invalid("id must be a string")
        head["id"] = document["id"]
    wanted = _wanted(document, card)

    def encode(answer: Answer) -> Reply:
        arrays = answer.arrays()
        binary = [name for name in wanted if wanted[name]]
        return codec.encode(head, "outputs", {name: arrays[name] for name in wanted}, binary)

    return query, encode


def _as_input(name: str, tensor: codec.Tensor, card: Card) -> codec.Tensor:
    """In the type that models take. Features may come as any numbers, and ids as any integers."""
    if name not in INPUTS:
        raise Invalid(f"unknown input {name!r}; the inputs are {', '.join(INPUTS)}")
    if tensor.dtype == (wanted := codec.DTYPES[INPUTS[name]]):
        return tensor
    if not np.can_cast(tensor.dtype, wanted, "same_kind"):
        raise Invalid(f"{name} must be INT64 or another integer type, not {codec.DATATYPES[tensor.dtype]}")
    if tensor.size > (most := most_values(card, name)):  # before converting, which may take 8 times the room
        raise TooLarge(f"{name} has too many values; the limit is {most} per request")
    with np.errstate(over="ignore"):  # a float that is too large becomes infinite, and is refused later
        return tensor.astype(wanted)


def _wanted(document: dict[str, Any], card: Card) -> dict[str, bool]:
    """Each output to send, and whether in binary."""
    binary = codec.parameters(document).get("binary_data_output", False)
    offered = output_kind(card).output_names(card.output)
    entries = document.get("outputs") or [{"name": name} for name in offered]
    if not (isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries)):
        raise Invalid("outputs must be a list of objects")
    wanted = {}
    for entry in entries:
        name, options = str(entry.get("name"))[:80], codec.parameters(entry)
        if name not in offered:
            raise Invalid(f"there is no output {name!r}; this server gives {' and '.join(offered)}")
        if options.get("classification"):
            raise Invalid("the classification extension is not supported")
        wanted[name] = bool(options.get("binary_data", binary))
    return wanted
