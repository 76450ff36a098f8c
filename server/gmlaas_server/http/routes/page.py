"""The operator's page. Its files hold no data: the script asks `/admin/keys`, with the admin key."""

from collections.abc import Awaitable, Callable
from importlib.resources import files

from fastapi import APIRouter, Response

FILES = {
    "/admin/": ("index.html", "text/html"),
    "/admin/page.css": ("page.css", "text/css"),
    "/admin/page.js": ("page.js", "text/javascript"),
}
HEADERS = {
    # Trusted types make the browser refuse any string as markup. No form can put the key in a URL.
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'",
    "cross-origin-opener-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "cache-control": "no-store",
}


def router() -> APIRouter:
    routes = APIRouter(include_in_schema=False)
    for path, (name, media_type) in FILES.items():
        content = files(__package__).joinpath("static", name).read_bytes()
        routes.add_api_route(path, _sender(content, media_type))
    return routes


def _sender(content: bytes, media_type: str) -> Callable[[], Awaitable[Response]]:
    async def send() -> Response:
        return Response(content, headers=HEADERS, media_type=media_type)

    return send
