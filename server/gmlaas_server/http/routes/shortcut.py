"""Predictions skip FastAPI's middleware and routing, which would add a fifth to a small request's time."""

from typing import Any

from fastapi import FastAPI
from starlette.types import Receive, Scope, Send

from gmlaas_server.http.routes import v1, v2
from gmlaas_server.http.routes.exchange import predict, problem_response, refusal_response
from gmlaas_server.service import Service
from gmlaas_shared.errors import Refusal, problem


class ShortcutApp(FastAPI):
    """Calls what the prediction routes call. Anything else, an unknown model too, is routed as usual."""

    def __init__(self, service: Service, **options: Any) -> None:
        super().__init__(**options)
        self._service = service
        decoders = {
            "/v1/models/{}/predict": v1.decode,
            "/v2/models/{}/infer": v2.decode,
            f"/v2/models/{{}}/versions/{v2.VERSION}/infer": v2.decode,
        }
        self._shortcuts = {
            path.format(name): (name, decode) for path, decode in decoders.items() for name in service.cards
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = self._shortcuts.get(scope["path"]) if scope.get("method") == "POST" else None
        if route is None:
            return await super().__call__(scope, receive, send)
        try:
            body, headers = await predict(self._service, scope, receive, *route)
        except Refusal as refusal:
            return await refusal_response(refusal)(scope, receive, send)
        except Exception:
            failure = problem(500, "the server failed; its log has the cause")
            await problem_response(failure, {"connection": "close"})(scope, receive, send)  # as uvicorn will
            raise
        fields = [(name.encode(), value.encode()) for name, value in headers.items()]
        fields.append((b"content-length", b"%d" % len(body)))
        await send({"type": "http.response.start", "status": 200, "headers": fields})
        await send({"type": "http.response.body", "body": body})
