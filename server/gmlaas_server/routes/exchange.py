"""What every route shares: keys and bodies in, answers and problem documents out."""

import math
import time
from collections.abc import Callable, Mapping
from typing import Any

import orjson
from fastapi import Request, Response
from starlette.requests import ClientDisconnect

from gmlaas_server import metrics
from gmlaas_server.service import Service
from gmlaas_shared.card import Card
from gmlaas_shared.errors import Invalid, Refusal, TooLarge, Unauthorized, problem
from gmlaas_shared.query import Answer, Query

Encoder = Callable[[Answer], tuple[bytes, dict[str, str]]]
Decoder = Callable[[Request, bytes, Card], tuple[Query, Encoder]]


def bearer(request: Request) -> str:
    scheme, _, key = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not key.strip():
        raise Unauthorized("a key is required: send it as `Authorization: Bearer KEY`")
    return key.strip()


async def read_body(request: Request, limit: int) -> bytes:
    if request.headers.get("content-encoding", "identity") != "identity":
        raise Invalid("compressed bodies (Content-Encoding) are not accepted")
    chunks, size = [], 0
    if int(request.headers.get("content-length", 0)) <= limit:
        try:
            async for chunk in request.stream():
                if (size := size + len(chunk)) > limit:
                    break
                chunks.append(chunk)
            else:
                return b"".join(chunks)
        except ClientDisconnect:
            raise Invalid("the body is truncated") from None
    raise TooLarge(f"the body is larger than the limit of {limit} bytes")


async def predict(service: Service, request: Request, name: str, decode: Decoder) -> Response:
    began = time.perf_counter()
    account = await service.authenticate(bearer(request))
    card = service.card(name)
    query, encode = decode(request, await read_body(request, card.limits.max_body_bytes), card)
    answer, receipt = await service.predict(
        account, card, query, request.headers.get("idempotency-key") or None
    )
    body, headers = encode(answer)
    metrics.record(card.name, len(answer.labels), time.perf_counter() - began)
    return Response(body, headers=headers | receipt.headers())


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
