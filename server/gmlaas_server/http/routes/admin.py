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
from gmlaas_server.limits import Count, Size
from gmlaas_server.metering.accounts import new_key
from gmlaas_server.metering.changes import KeyChanges
from gmlaas_server.metering.directory import Selection
from gmlaas_server.service import Service
from gmlaas_shared.booleans import without_booleans
from gmlaas_shared.errors import Invalid, Unauthorized, Unavailable, one_line
from gmlaas_shared.protocol.jsontext import parse_object
from gmlaas_shared.protocol.keyreport import KeyPage, KeyReport, KeyWithSecret, Order, Status

MAX_BODY_BYTES = 4096


class Search(BaseModel, extra="forbid"):
    search: str = Field(default="", description="Part of a name or an id, in any case.")
    status: Status | None = None
    sort: Order = "name"
    order: Literal["asc", "desc"] = "asc"
    offset: Count = 0
    limit: Count | None = Field(default=None, description="Without it, every key that matches.")
    ids: str | None = Field(default=None, description="These keys alone, joined by commas, in this order.")


class ServerInfo(BaseModel):
    """The models, and the limits of a key that has none of its own."""

    models: list[str]
    defenses: list[str]
    budget: str
    rate: str
    burst: Size | None
    total_rate: str


def router(service: Service, admin_key: str) -> APIRouter:
    store, settings = service.store, service.settings

    async def require_admin(request: Request, response: Response) -> None:
        response.headers["cache-control"] = "no-store"
        if not hmac.compare_digest(bearer(request).encode(), admin_key.encode()):
            raise Unauthorized("this route needs the admin key")

    async def read_changes(request: Request) -> KeyChanges:
        changes = _validated(KeyChanges, parse_object(await read_body(request, MAX_BODY_BYTES) or b"{}"))
        if unknown := set(changes.models or []) - service.cards.keys():
            raise Invalid(
                f"models: {min(unknown)!r:.80} is not served here; choose from {', '.join(service.cards)}"
            )
        return changes

    routes = APIRouter(tags=["Admin"], dependencies=[Depends(require_admin)])
    body = openapi.body(KeyChanges.model_json_schema(), {"a key": {"name": "trial", "budget": 1000}})
    searches = Search.model_json_schema()["properties"]
    parameters = [{"name": name, "in": "query", "schema": schema} for name, schema in searches.items()]

    @routes.get("/admin/server", openapi_extra=openapi.ADMIN)
    async def server_info() -> ServerInfo:
        return ServerInfo(
            models=[*service.cards],
            defenses=[*settings.active_defenses()],
            budget=settings.key_budget.text,
            rate=settings.rate,
            burst=settings.limit and settings.limit.burst,
            total_rate=settings.total_rate,
        )

    @routes.post("/admin/keys", status_code=201, openapi_extra=openapi.ADMIN | body)
    async def create_key(request: Request) -> KeyWithSecret:
        """The reply is the only place where the key appears."""
        key, changes = new_key(), await read_changes(request)
        return KeyWithSecret(key=key, **vars(await store.add(key, **vars(changes))))

    @routes.get("/admin/keys", openapi_extra=openapi.ADMIN | {"parameters": parameters})
    async def list_keys(request: Request) -> KeyPage:
        """Each key's limits and use, and its standing with each defense that has judged it."""
        asked = _validated(Search, dict(request.query_params))
        if asked.ids is not None:
            return await store.page_of(asked.ids.split(","))
        selection = Selection(asked.search, asked.status, asked.sort)
        return await store.page(selection, asked.order == "desc", asked.offset, asked.limit)

    @routes.get("/admin/keys/{key_id}", openapi_extra=openapi.ADMIN)
    async def show_key(key_id: str) -> KeyReport:
        return await store.report(key_id)

    @routes.patch("/admin/keys/{key_id}", openapi_extra=openapi.ADMIN | body)
    async def update_key(key_id: str, request: Request) -> KeyReport:
        """Change what the body names. The key's secret and counts stay."""
        return await store.update(key_id, await read_changes(request))

    @routes.post("/admin/keys/{key_id}/rotate", openapi_extra=openapi.ADMIN)
    async def rotate_key(key_id: str) -> KeyWithSecret:
        """Replace the key's secret at once. Its id, limits, usage, evidence and kept items stay."""
        key = new_key()
        return KeyWithSecret(key=key, **vars(await store.rotate(key_id, key)))

    @routes.post("/admin/keys/{key_id}/revoke", openapi_extra=openapi.ADMIN)
    async def revoke_key(key_id: str) -> KeyReport:
        return await store.revoke(key_id)

    @routes.post("/admin/keys/{key_id}/reset", openapi_extra=openapi.ADMIN)
    async def reset_key(key_id: str) -> KeyReport:
        """Zero the key's counts, which renews its budget. Its use by month and by hour stays."""
        return await store.reset(key_id)

    @routes.post("/admin/keys/{key_id}/clear", openapi_extra=openapi.ADMIN)
    async def clear_key(key_id: str) -> KeyReport:
        """Forget the key's flags and the evidence against it. Its counts and watermarks stay."""
        return await store.clear(key_id)

    @routes.post("/admin/keys/{key_id}/erase", openapi_extra=openapi.ADMIN)
    async def erase_items(key_id: str) -> KeyReport:
        """Delete the items that tiebreak or dawn kept of the key. They can then no longer trace a copy."""
        return await store.erase(key_id)

    @routes.get("/metrics", openapi_extra=openapi.ADMIN, response_class=Response)
    async def prometheus() -> Response:
        flagged = {}
        with suppress(Unavailable):  # the other figures matter most while Redis is down
            counts = await store.flagged()
            flagged = {name: counts[name] for name in service.cards}
        return Response(metrics.render(flagged), media_type=CONTENT_TYPE_LATEST)

    return routes


def _validated[Model: BaseModel](model: type[Model], given: dict[str, Any]) -> Model:
    try:
        return without_booleans(model.model_validate(given), given)
    except ValidationError as error:
        raise Invalid(one_line(error)) from None
