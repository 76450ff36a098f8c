"""`/admin` and `/metrics`, behind the admin key."""

import hmac
from contextlib import suppress
from typing import Any, Literal

from fastapi import APIRouter, Depends, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import BaseModel, Field, ValidationError

from gmlaas_server import metrics
from gmlaas_server.http.routes import openapi
from gmlaas_server.http.routes.exchange import bearer, read_body
from gmlaas_server.metering.store import new_key
from gmlaas_server.service import Service
from gmlaas_server.settings import Count, RateText
from gmlaas_shared.booleans import without_booleans
from gmlaas_shared.card import Usage
from gmlaas_shared.errors import Invalid, Unauthorized, Unavailable, one_line
from gmlaas_shared.protocol.jsontext import parse_object
from gmlaas_shared.protocol.keyreport import KeyReport

MAX_BODY_BYTES = 4096


class NewKey(BaseModel, extra="forbid"):
    """Limits left out follow the server's."""

    # No control characters, so that a name cannot drive the terminal that lists it.
    name: str = Field(default="client", min_length=1, max_length=100, pattern=r"^[^\x00-\x1f\x7f-\x9f]*$")
    budget: Count | Literal["off"] | None = None
    rate: RateText | None = None


def router(service: Service, admin_key: str) -> APIRouter:
    store = service.store

    async def require_admin(request: Request, response: Response) -> None:
        response.headers["cache-control"] = "no-store"
        if not hmac.compare_digest(bearer(request).encode(), admin_key.encode()):
            raise Unauthorized("this route needs the admin key")

    routes = APIRouter(tags=["Admin"], dependencies=[Depends(require_admin)])
    new_key_body = openapi.body(NewKey.model_json_schema(), {"a key": {"name": "trial", "budget": 1000}})

    @routes.post("/admin/keys", status_code=201, openapi_extra=openapi.ADMIN | new_key_body)
    async def create_key(request: Request) -> dict[str, Any]:
        """The reply is the only place where the key appears."""
        given = parse_object(await read_body(request, MAX_BODY_BYTES) or b"{}")
        try:
            wanted = without_booleans(NewKey.model_validate(given), given)
        except ValidationError as error:
            raise Invalid(one_line(error)) from None
        key = new_key()
        return {"key": key, **(await store.add(key, wanted.name, wanted.budget, wanted.rate)).model_dump()}

    @routes.get("/admin/keys", openapi_extra=openapi.ADMIN)
    async def list_keys() -> dict[str, list[KeyReport]]:
        """Each key's use, its altered answers, and its standing with each defense that has judged it."""
        return {"keys": await store.reports()}

    @routes.post("/admin/keys/{key_id}/revoke", openapi_extra=openapi.ADMIN)
    async def revoke_key(key_id: str) -> Usage:
        return await store.revoke(key_id)

    @routes.post("/admin/keys/{key_id}/reset", openapi_extra=openapi.ADMIN)
    async def reset_key(key_id: str) -> Usage:
        """Zero the key's counts, which renews its budget. A revoked key stays revoked."""
        return await store.reset(key_id)

    @routes.post("/admin/keys/{key_id}/clear", openapi_extra=openapi.ADMIN)
    async def clear_key(key_id: str) -> Usage:
        """Forget the key's flags and the evidence against it. Its counts and watermarks stay."""
        return await store.clear(key_id)

    @routes.get("/metrics", openapi_extra=openapi.ADMIN, response_class=Response)
    async def prometheus() -> Response:
        flagged = {}
        with suppress(Unavailable):  # the other figures matter most while Redis is down
            live = [key for key in await store.reports() if not key.revoked]
            pairs = {(key.id, each.model) for key in live for each in key.suspicions if each.flagged}
            flagged = {name: sum(model == name for _, model in pairs) for name in service.cards}
        return Response(metrics.render(flagged), media_type=CONTENT_TYPE_LATEST)

    return routes
