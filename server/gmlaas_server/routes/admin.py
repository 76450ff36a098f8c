"""`/admin` and `/metrics`, behind the admin key."""

import hmac
from typing import Any, Literal

from fastapi import APIRouter, Depends, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import BaseModel, Field, ValidationError

from gmlaas_server import metrics
from gmlaas_server.routes import openapi
from gmlaas_server.routes.exchange import bearer, read_body
from gmlaas_server.settings import Count, RateText
from gmlaas_server.store import Store, new_key
from gmlaas_shared.card import Usage
from gmlaas_shared.codec import parse_object
from gmlaas_shared.errors import Invalid, Unauthorized, one_line

MAX_BODY_BYTES = 4096


class NewKey(BaseModel, extra="forbid"):
    """Limits left out follow the server's."""

    # No control characters, so that a name cannot drive the terminal that lists it.
    name: str = Field(default="client", min_length=1, max_length=100, pattern=r"^[^\x00-\x1f\x7f-\x9f]*$")
    budget: Count | Literal["off"] | None = None
    rate: RateText | None = None


def router(store: Store, admin_key: str) -> APIRouter:
    async def require_admin(request: Request) -> None:
        if not hmac.compare_digest(bearer(request).encode(), admin_key.encode()):
            raise Unauthorized("this route needs the admin key")

    routes = APIRouter(tags=["Admin"], dependencies=[Depends(require_admin)])
    new_key_body = openapi.body(NewKey.model_json_schema(), {"a key": {"name": "trial", "budget": 1000}})

    @routes.post("/admin/keys", status_code=201, openapi_extra=openapi.ADMIN | new_key_body)
    async def create_key(request: Request) -> dict[str, Any]:
        """The reply is the only place where the key appears."""
        try:
            wanted = NewKey.model_validate(parse_object(await read_body(request, MAX_BODY_BYTES) or b"{}"))
        except ValidationError as error:
            raise Invalid(one_line(error)) from None
        key = new_key()
        return {"key": key, **(await store.add(key, wanted.name, wanted.budget, wanted.rate)).model_dump()}

    @routes.get("/admin/keys", openapi_extra=openapi.ADMIN)
    async def list_keys() -> dict[str, list[Usage]]:
        return {"keys": await store.all_usage()}

    @routes.post("/admin/keys/{key_id}/revoke", openapi_extra=openapi.ADMIN)
    async def revoke_key(key_id: str) -> Usage:
        return await store.revoke(key_id)

    @routes.post("/admin/keys/{key_id}/reset", openapi_extra=openapi.ADMIN)
    async def reset_key(key_id: str) -> Usage:
        """Zero the key's counts, which renews its budget. A revoked key stays revoked."""
        return await store.reset(key_id)

    @routes.get("/metrics", openapi_extra=openapi.ADMIN, response_class=Response)
    async def prometheus() -> Response:
        return Response(metrics.render(), media_type=CONTENT_TYPE_LATEST)

    return routes
