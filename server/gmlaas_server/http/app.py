"""The FastAPI application."""

import gc
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version

from fastapi import FastAPI, Request, Response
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
        await service.store.close()

    app = ShortcutApp(
        service,
        title="gmlaas",
        version=version("gmlaas"),
        summary="Graph neural networks behind a metered API. Press Authorize and paste your key.",
        lifespan=lifespan,
        redoc_url=None,
    )
    for router in (v2.router(service), v1.router(service), admin.router(service, admin_key), page.router()):
        app.include_router(router)
    app.openapi()["components"]["securitySchemes"] = openapi.SECURITY_SCHEMES

    @app.exception_handler(Refusal)
    async def refused(request: Request, error: Refusal) -> Response:
        return refusal_response(error)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        detail = f"{error.detail}: {request.method} {request.url.path:.200}; see /docs"
        return problem_response(problem(error.status_code, detail), error.headers)

    return app
