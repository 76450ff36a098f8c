"""The operator's page and `/docs`. Their files hold no data, and load nothing from other hosts."""

import mimetypes
from collections.abc import Awaitable, Callable
from importlib.resources import files
from importlib.resources.abc import Traversable

from fastapi import APIRouter, Response
from fastapi.responses import RedirectResponse

OWN, SWAGGER = files(__package__) / "static", files("fastapi_offline") / "static"
# No form can put a key in a URL.
POLICY = (
    "default-src 'none'; script-src 'self'; connect-src 'self'; img-src data:; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'"
)
# Trusted types make the browser refuse any string as markup. Swagger UI cannot work under them.
ADMIN_POLICY = f"{POLICY}; style-src 'self'; require-trusted-types-for 'script'"
DOCS_POLICY = f"{POLICY}; style-src 'self' 'unsafe-inline'"


def router() -> APIRouter:
    routes = APIRouter(include_in_schema=False)
    admin = {f"/admin/{file.name}": file for file in (OWN / "admin").iterdir()}
    admin["/admin/"] = OWN / "admin/index.html"
    docs = {"/docs": OWN / "docs/index.html", "/docs/start.js": OWN / "docs/start.js"}
    docs |= {f"/docs/{name}": SWAGGER / name for name in ("swagger-ui-bundle.js", "swagger-ui.css")}
    for served, policy in ((admin, ADMIN_POLICY), (docs, DOCS_POLICY)):
        for path, file in served.items():
            routes.add_api_route(path, _sender(file, policy))

    @routes.get("/admin")
    async def add_slash() -> Response:
        return RedirectResponse("admin/")  # relative, so it keeps a proxy's scheme and prefix

    return routes


def _sender(file: Traversable, policy: str) -> Callable[[], Awaitable[Response]]:
    content, (media_type, _) = file.read_bytes(), mimetypes.guess_type(file.name)
    headers = {
        "content-security-policy": policy,
        "cross-origin-opener-policy": "same-origin",
        "x-content-type-options": "nosniff",
        "cache-control": "no-store",
    }

    async def send() -> Response:
        return Response(content, headers=headers, media_type=media_type)

    return send
