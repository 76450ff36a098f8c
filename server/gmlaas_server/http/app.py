"""The FastAPI application."""

import gc
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from urllib.parse import quote

from fastapi import FastAPI, Request, Response
from fastapi.responses import RedirectResponse
from starlette.datastructures import URL
from starlette.exceptions import HTTPException

from gmlaas_server.http.routes import admin, openapi, page, v1, v2
from gmlaas_server.http.routes.exchange import problem_response, refusal_response
from gmlaas_server.http.routes.shortcut import ShortcutApp
from gmlaas_server.service import Service
from gmlaas_shared.errors import Refusal, problem


def create_app(service: Service, admin_key: str) -> FastAPI:
    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        await service.open()
        gc.freeze()  # a full collection over torch's objects would stall a request for a quarter of a second
        gc.set_threshold(700)  # short pauses again; the command line raises it for start-up
        yield
        await service.close()
        gc.unfreeze()  # or Triton, in torch's CUDA build, reports its objects as leaked on exit

    app = ShortcutApp(
        service,
        title="gmlaas",
        version=version("gmlaas"),
        summary="Graph neural networks behind a metered API. Press Authorize and paste your key.",
        lifespan=lifespan,
        docs_url=None,  # the page's router has one that needs no internet
        redoc_url=None,
        redirect_slashes=False,  # it would name the scheme http, even behind an https proxy
    )
    for router in (v2.router(service), v1.router(service), admin.router(service, admin_key), page.router()):
        app.include_router(router)
    openapi.complete(app.openapi(), service.cards)

    @app.exception_handler(Refusal)
    async def refused(request: Request, error: Refusal) -> Response:
        return refusal_response(error)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        if error.status_code == 404 and (last := re.search(r"/([^/]+)/$", request.url.path)):
            return RedirectResponse(URL(path=f"../{quote(last[1])}", query=request.url.query))
        detail = f"{error.detail}: {request.method} {request.url.path:.200}; see /docs"
        return problem_response(problem(error.status_code, detail), error.headers)

    return app
