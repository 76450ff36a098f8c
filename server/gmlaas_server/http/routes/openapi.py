"""The `/docs` entries of routes that read their own bodies, with examples that fit the served models."""

from collections.abc import Mapping
from typing import Any

from gmlaas_server.http.examples import example_queries
from gmlaas_shared.card import Card
from gmlaas_shared.protocol.codec import DTYPES, from_lists
from gmlaas_shared.query import INPUTS

Schema = dict[str, Any]

SECURITY_SCHEMES = {name: {"type": "http", "scheme": "bearer"} for name in ("client key", "admin key")}
_REFUSED = {
    "description": "Refused, at no cost: an RFC 9457 problem document whose `detail` names the cause.",
    "content": {"application/problem+json": {"schema": {"type": "object"}}},
}
CLIENT: Schema = {"security": [{"client key": []}], "responses": {"4XX": _REFUSED, "503": _REFUSED}}
ADMIN: Schema = CLIENT | {"security": [{"admin key": []}]}


def named(cards: Mapping[str, Card], *more: Schema) -> Schema:
    name = {"name": "name", "in": "path", "required": True, "schema": {"type": "string"}}
    return CLIENT | {"parameters": [name | {"example": next(iter(cards))}, *more]}


def body(schema: Schema, examples: Mapping[str, Schema]) -> Schema:
    content = {"schema": schema, "examples": {title: {"value": value} for title, value in examples.items()}}
    return {"requestBody": {"required": True, "content": {"application/json": content}}}


def predict(cards: Mapping[str, Card]) -> Schema:
    ids = _array({"type": "integer", "minimum": 0})
    two_rows = _array(ids) | {"minItems": 2, "maxItems": 2}
    x = _array(_array({"type": "number"}))
    fields = {"x": x, "edge_index": two_rows, "nodes": ids, "pairs": two_rows, "batch": ids}
    schema = {"type": "object", "properties": fields, "additionalProperties": False}
    return _retriable(cards) | body(schema, example_queries(next(iter(cards.values()))))


def infer(cards: Mapping[str, Card]) -> Schema:
    fields = {
        "name": {"enum": list(INPUTS)},
        "datatype": {"enum": list(DTYPES)},
        "shape": _array({"type": "integer", "minimum": 0}),
        "data": _array({"type": "number"}),
    }
    tensor = {"type": "object", "properties": fields, "required": ["name", "datatype", "shape"]}
    schema = {"type": "object", "properties": {"inputs": _array(tensor)}, "required": ["inputs"]}
    examples = {
        title: {"inputs": [_tensor(name, data) for name, data in query.items()]}
        for title, query in example_queries(next(iter(cards.values()))).items()
    }
    return _retriable(cards) | body(schema, examples)


def _retriable(cards: Mapping[str, Card]) -> Schema:
    about = "Sending the same request under the same value again costs no budget and gets the same answer."
    return named(
        cards, {"name": "Idempotency-Key", "in": "header", "description": about, "schema": {"type": "string"}}
    )


def _array(items: Schema) -> Schema:
    return {"type": "array", "items": items}


def _tensor(name: str, data: list[Any]) -> Schema:
    values = from_lists(name, data, INPUTS[name])
    return {"name": name, "datatype": INPUTS[name], "shape": values.shape, "data": values.ravel().tolist()}
