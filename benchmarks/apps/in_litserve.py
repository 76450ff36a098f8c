"""The LitServe server. Its one argument is a JSON object of the keywords of `main`."""

import gc
import json
import sys
from typing import Annotated, Any

import litserve
from fastapi import Body, Response

from benchmarks.apps.packing import Arrays, unpack


class API(litserve.LitAPI):
    def setup(self, device: str) -> None:
        from benchmarks.apps.answering import Models  # here, so that only the workers import torch

        self.models = Models()
        gc.freeze()

    async def authorize(self) -> None:
        """Lets everyone in, as LitServe's default does, but without its hop to a thread."""

    def decode_request(
        self, request: Annotated[bytes, Body(media_type="application/octet-stream")]
    ) -> Arrays:
        return unpack(request)

    def predict(self, queries: Any) -> Any:
        return self.models.answer(queries) if self.max_batch_size > 1 else self.models.answer([queries])[0]

    def encode_response(self, labels: Any) -> Response:
        return Response(labels.tobytes())


class AsyncAPI(API):
    async def decode_request(self, request: Annotated[bytes, Body()]) -> Arrays:  # type: ignore[override]
        return super().decode_request(request)

    async def predict(self, queries: Any) -> Any:
        return super().predict(queries)

    async def encode_response(self, labels: Any) -> Response:  # type: ignore[override]
        return super().encode_response(labels)


def main(port: int, workers: int = 1, api_servers: int = 1, **options: Any) -> None:
    api = (AsyncAPI if options.get("enable_async") else API)(**options)
    # 0.2.19 passes fast_queue on under a wrong name, and so ignores it. Forced on, it never answers.
    server = litserve.LitServer(api, "cpu", workers_per_device=workers, timeout=False, fast_queue=True)
    gc.freeze()
    server.run("127.0.0.1", port, api_servers, log_level="warning", generate_client_file=False)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
