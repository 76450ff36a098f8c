"""What every route shares: keys and bodies in, answers and problem documents out."""

import asyncio
import math
import time
import zlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import orjson
from fastapi import Request, Response
from starlette.types import Receive, Scope

from gmlaas_server import metrics
from gmlaas_server.metering.admission import JSON_WEIGHT, QueueSlot
from gmlaas_server.service import Service
from gmlaas_shared.card import Card
from gmlaas_shared.errors import Invalid, Refusal, TooLarge, Unauthorized, problem
from gmlaas_shared.protocol.codec import HEADER_LENGTH
from gmlaas_shared.protocol.jsontext import Body
from gmlaas_shared.query import Answer, Query

Headers = Mapping[bytes, bytes]  # as ASGI gives them, which is quicker than Starlette's
Reply = tuple[bytes, dict[str, str]]  # body and headers
Encoder = Callable[[Answer], Reply]
Decoder = Callable[[Headers, Body, Card], tuple[Query, Encoder]]

WINDOW_BITS = {b"gzip": 16 + zlib.MAX_WBITS, b"deflate": zlib.MAX_WBITS}  # how zlib names each format
INFLATED_PIECE = 2**18  # bytes, which take about a millisecond


def bearer(request: Request) -> str:
    return _bearer(dict(request.headers.raw))


async def read_body(request: Request, limit: int) -> Body:
    return await _read(dict(request.headers.raw), request.receive, limit)


async def predict(service: Service, scope: Scope, receive: Receive, name: str, decode: Decoder) -> Reply:
    """One request, from its key to its encoded answer."""
    began, headers = time.perf_counter(), dict(scope["headers"])
    account = await service.authenticate(_bearer(headers))
    card = service.card(name)
    with service.admit(account) as slot:
        body = await _read(headers, receive, card.limits.max_body_bytes, slot)
        weight = max(size := len(body), JSON_WEIGHT * _json_bytes(scope["path"], headers, size))
        query, encode = await service.run(account, weight, partial(decode, headers, body, card))
        del body
        idempotency_key = headers.get(b"idempotency-key", b"").decode("latin-1") or None
        answer, receipt = await service.predict(account, card, query, idempotency_key, size)
    content, about = encode(answer)
    metrics.record(card.name, len(answer.labels), time.perf_counter() - began)
    return content, about | receipt.headers()


async def respond(service: Service, request: Request, decode: Decoder) -> Response:
    """`predict`, for a route."""
    name = request.path_params["name"]
    content, headers = await predict(service, request.scope, request.receive, name, decode)
    return Response(content, headers=headers)


def refusal_response(refusal: Refusal) -> Response:
    metrics.REFUSALS.labels(refusal.type.rpartition(":")[2]).inc()
    headers = dict(refusal.headers)
    if refusal.retry_after is not None:
        headers["retry-after"] = str(math.ceil(refusal.retry_after))
    if isinstance(refusal, Unauthorized):
        headers["www-authenticate"] = "Bearer"
    return problem_response(problem(refusal.status, str(refusal), refusal.type), headers)


def problem_response(document: dict[str, Any], headers: Mapping[str, str] | None = None) -> Response:
    return Response(orjson.dumps(document), document["status"], headers, "application/problem+json")


def _bearer(headers: Headers) -> str:
    scheme, _, key = headers.get(b"authorization", b"").decode("latin-1").partition(" ")
    if scheme.lower() != "bearer" or not key.strip():
        raise Unauthorized("a key is required: send it as `Authorization: Bearer KEY`")
    return key.strip()


def _json_bytes(path: str, headers: Headers, size: int) -> int:
    """How much of a body will be parsed as JSON, at most. `/v1` ignores the header."""
    declared = headers.get(HEADER_LENGTH.encode(), b"") if path.endswith("/infer") else b""
    return int(declared) if declared.isdigit() and len(declared) < 20 else size


async def _read(headers: Headers, receive: Receive, limit: int, slot: QueueSlot | None = None) -> memoryview:
    """The body, inflated if it came compressed. `limit` holds both before and after."""
    encoding = headers.get(b"content-encoding", b"identity").strip().lower()
    if encoding != b"identity" and encoding not in WINDOW_BITS:
        raise Invalid("Content-Encoding must be gzip or deflate, or be left out")
    body = await _receive(headers, receive, limit, slot)
    return body if encoding == b"identity" else await _inflate(body, WINDOW_BITS[encoding], limit, slot)


async def _inflate(body: memoryview, window_bits: int, limit: int, slot: QueueSlot | None) -> memoryview:
    """A piece at a time, so that a small body can neither fill the memory nor hold up other requests."""
    inflater, inflated, taken = zlib.decompressobj(window_bits), bytearray(), 0
    while True:
        piece = body[taken : taken + INFLATED_PIECE]
        try:
            inflated += (more := inflater.decompress(piece, INFLATED_PIECE))
        except zlib.error:
            raise Invalid("the body is not compressed as its Content-Encoding says") from None
        if len(inflated) > limit:
            raise TooLarge(f"the body, once inflated, is larger than the limit of {limit} bytes")
        if slot:
            slot.grow(len(inflated))
        if inflater.eof:
            if taken + len(piece) - len(inflater.unused_data) < len(body):
                raise Invalid("the body goes on after the end of its compressed data")
            return memoryview(inflated)
        if not (piece or more):
            raise Invalid("the compressed body is truncated")
        taken += len(piece) - len(inflater.unconsumed_tail)
        await asyncio.sleep(0)


async def _receive(headers: Headers, receive: Receive, limit: int, slot: QueueSlot | None) -> memoryview:
    """A declared length is judged before any of the body is read, and a chunked body as it grows."""
    size, filled, chunk, more = int(headers.get(b"content-length", 0)), 0, b"", True
    body = memoryview(b"")
    while (size := max(size, end := filled + len(chunk))) <= limit:
        if size > len(body):
            room = min(limit, max(size, 2 * len(body)))
            if slot:
                slot.grow(room)
            before, body = body[:filled], np.empty(room, np.uint8).data  # tensors will be views of it
            body[:filled] = before
        if chunk:
            body[filled:end], filled = chunk, end
        if not more:
            return body[:filled]
        message = await receive()
        if message["type"] != "http.request":
            raise Invalid("the body is truncated")
        chunk, more = message.get("body", b""), message.get("more_body", False)
    raise TooLarge(f"the body is larger than the limit of {limit} bytes")
