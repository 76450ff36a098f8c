"""The `/docs` entries of routes that read their own bodies, with examples that fit the served models."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from gmlaas_server.http.examples import example_queries
from gmlaas_shared.card import Card
from gmlaas_shared.graphs.base import FIELDS
from gmlaas_shared.outputs import output_kind
from gmlaas_shared.protocol.codec import DTYPES, from_lists
from gmlaas_shared.query import INPUTS, inputs_taken

Schema = dict[str, Any]

NUMBER: Schema = {"type": "number"}
WHOLE: Schema = {"type": "integer", "minimum": 0}
ABOUT = {
    "x": "A row of features for each node.",
    "edge_index": "The edges' sources, then their targets.",
    "edge_attr": "A row of features for each edge.",
    "edge_weight": "One for each edge.",
    "edge_type": "One for each edge.",
    "nodes": "Ids on the hosted graph, in place of `x`.",
    "targets": "The nodes of `x` to answer and pay for. By default, all.",
    "pairs": "The first nodes of the pairs to answer, then the second ones.",
    "batch": "The graph of each node, counting up from 0.",
}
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
    return _retriable(cards) | _json_exchange(list(cards.values()))


def infer(cards: Mapping[str, Card]) -> Schema:
    return _retriable(cards) | _tensor_exchange(list(cards.values()))


def complete(document: Schema, cards: Mapping[str, Card]) -> None:
    """Add the keys, and a section for each model, whose examples and schemas are its own."""
    document["components"]["securitySchemes"] = SECURITY_SCHEMES
    exchanges = {"/v1/models/{name}/predict": _json_exchange, "/v2/models/{name}/infer": _tensor_exchange}
    own_paths = {}
    for name, card in cards.items():
        for path, exchange in exchanges.items():
            general = document["paths"][path]["post"]
            own: Schema = {"tags": [f"Model {name}"], "operationId": f"{general['operationId']}_{name}"}
            own["parameters"] = [each for each in general["parameters"] if each["in"] != "path"]
            own_paths[path.format(name=quote(name))] = {"post": general | exchange([card]) | own}
    document["paths"] = own_paths | document["paths"]


def _json_exchange(cards: list[Card]) -> Schema:
    """The body and the answer of `/v1`, for any of these models. The examples are the first one's."""
    inputs = {name: _input(name) for card in cards for name in inputs_taken(card)}
    query = {"type": "object", "properties": inputs, "additionalProperties": False}
    answers = [_answer(card) for card in cards]
    answer = answers[0] if len(answers) == 1 else {"anyOf": answers}
    return body(query, example_queries(cards[0])) | _answered(answer)


def _tensor_exchange(cards: list[Card]) -> Schema:
    """The same for `/v2`."""
    inputs = _tensors([name for card in cards for name in inputs_taken(card)])
    outputs = _tensors([name for card in cards for name in output_kind(card).output_names(card.output)])
    query = {"type": "object", "properties": {"inputs": inputs}, "required": ["inputs"]}
    answer = {"type": "object", "properties": {"model_name": {"type": "string"}, "outputs": outputs}}
    examples = {
        title: {"inputs": [_tensor(name, data) for name, data in example.items()]}
        for title, example in example_queries(cards[0]).items()
    }
    return body(query, examples) | _answered(answer)


def _input(name: str) -> Schema:
    layout = FIELDS[name]
    entries = _array(NUMBER if layout.datatype == "FP32" else WHOLE)
    if layout.paired:
        entries = _array(entries, 2)
    elif name in ("x", "edge_attr"):
        entries = _array(entries)
    return entries | {"description": ABOUT[name]}


def _answer(card: Card) -> Schema:
    kind, tensors = output_kind(card), {}
    for name in kind.output_names(card.output):
        row = WHOLE if name == "labels" else NUMBER
        for length in kind.row_shape(name, card.classes):
            row = _array(row, length)
        tensors[name] = _array(row)
    return {"type": "object", "properties": tensors, "required": list(tensors)}


def _tensors(names: list[str]) -> Schema:
    fields = {
        "name": {"enum": list(dict.fromkeys(names))},
        "datatype": {"enum": list(DTYPES)},
        "shape": _array(WHOLE),
        "data": _array(NUMBER),
    }
    return _array({"type": "object", "properties": fields, "required": ["name", "datatype", "shape"]})


def _answered(schema: Schema) -> Schema:
    answered = {"description": "One row for each query.", "content": {"application/json": {"schema": schema}}}
    return {"responses": {"200": answered} | CLIENT["responses"]}


def _retriable(cards: Mapping[str, Card]) -> Schema:
    about = "Sending the same request under the same value again costs no budget and gets the same answer."
    return named(
        cards, {"name": "Idempotency-Key", "in": "header", "description": about, "schema": {"type": "string"}}
    )


def _array(items: Schema, length: int | None = None) -> Schema:
    return {"type": "array", "items": items} | ({"minItems": length, "maxItems": length} if length else {})


def _tensor(name: str, data: list[Any]) -> Schema:
    values = from_lists(name, data, INPUTS[name])
    return {"name": name, "datatype": INPUTS[name], "shape": values.shape, "data": values.ravel().tolist()}
