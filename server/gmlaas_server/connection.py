"""uvicorn's HTTP connection, with limits on a request's headers and its time to arrive."""

import asyncio
from typing import Any, cast

import orjson
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from gmlaas_shared.errors import problem

MAX_HEADER_BYTES = 64 * 2**10


class _Writer:
    """A transport that sends an answer's head with its body, which saves a packet and a client's waking."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self._head = transport, b""
        self.is_closing = transport.is_closing

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        if not self._head and data.startswith(STATUS_LINE[200]):
            self._head = data
        else:
            self._transport.write(self._head + data)
            self._head = b""

    def flush(self) -> None:
        """For an answer without a body."""
        if self._head:
            self.write(b"")

    def close(self) -> None:
        self.flush()
        self._transport.close()


class Connection(HttpToolsProtocol):
    def __init__(self, *, receive_seconds: float, **others: Any) -> None:
        super().__init__(**others)
        self._seconds = receive_seconds
        self._timer: asyncio.TimerHandle | None = None
        self._arriving = True
        self._header_bytes = 0  # since the last piece of a body, so trailers count too

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._writer = _Writer(transport)
        self.transport = cast(asyncio.Transport, self._writer)
        self._start_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._arriving = True
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > MAX_HEADER_BYTES:
            self._refuse(431, f"the headers are larger than the limit of {MAX_HEADER_BYTES} bytes")
        elif self._arriving and self._timer is None:  # a request that comes in one piece needs none
            self._start_timer()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._arriving, self._header_bytes = False, 0
        self._stop_timer()
        super().on_message_complete()

    def on_response_complete(self) -> None:
        self._writer.flush()
        super().on_response_complete()

    def _start_timer(self) -> None:
        cause = f"the request did not arrive within {self._seconds:g} seconds"
        self._timer = self.loop.call_later(self._seconds, self._refuse, 408, cause)

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _refuse(self, status: int, cause: str) -> None:
        if not self.transport.is_closing():
            body = orjson.dumps(problem(status, cause))
            head = (
                b"content-type: application/problem+json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n"
            )
            self.transport.write(STATUS_LINE[status] + head % len(body) + body)
            self.transport.close()
