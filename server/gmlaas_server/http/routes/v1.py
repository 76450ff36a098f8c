"""`/v1`: plain JSON, for people and curl."""

import orjson
from fastapi import APIRouter, Request, Response

from gmlaas_server.http.routes import openapi
from gmlaas_server.http.routes.exchange import Encoder, Headers, Reply, bearer, respond
from gmlaas_server.service import Service
from gmlaas_shared.card import Card
from gmlaas_shared.errors import Invalid
from gmlaas_shared.protocol import codec
from gmlaas_shared.protocol.jsontext import Body, parse_object
from gmlaas_shared.protocol.keyreport import KeyUsage
from gmlaas_shared.query import INPUTS, Answer, Query, most_values


def router(service: Service) -> APIRouter:
    routes = APIRouter(prefix="/v1", tags=["JSON"])

    @routes.post("/models/{name}/predict", name="predict", openapi_extra=openapi.predict(service.cards))
    async def predict_json(request: Request) -> Response:
        """Answer for node ids, or a graph that you send. Each row of the answer costs one query."""
        return await respond(service, request, decode)

    @routes.get("/models", openapi_extra=openapi.CLIENT)
    async def models(request: Request) -> dict[str, list[Card]]:
        return {"models": service.cards_for(await service.usage(bearer(request)))}

    @routes.get("/models/{name}", openapi_extra=openapi.named(service.cards))
    async def card(request: Request) -> Card:
        return service.card(request.path_params["name"], await service.usage(bearer(request)))

    @routes.get("/usage", openapi_extra=openapi.CLIENT)
    async def usage(request: Request) -> KeyUsage:
        return await service.usage(bearer(request))

    return routes


def decode(headers: Headers, body: Body, card: Card) -> tuple[Query, Encoder]:
    document = parse_object(body)
    if unknown := document.keys() - INPUTS.keys():
        raise Invalid(f"unknown field {min(unknown)!r:.80}; the fields are {', '.join(INPUTS)}")
    if document.get("edge_index") == []:
        del document["edge_index"]
    tensors = {
        name: codec.from_lists(name, data, INPUTS[name], most_values(card, name))
        for name, data in document.items()
        if data is not None
    }
    return Query(**tensors), _encode


def _encode(answer: Answer) -> Reply:
    body = orjson.dumps(answer.arrays(), option=orjson.OPT_SERIALIZE_NUMPY)
    return body, {"content-type": "application/json"}
