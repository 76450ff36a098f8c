"""uvicorn's HTTP connection, with limits on pipelining, a request's headers and its time to arrive."""

import asyncio
import time
from itertools import chain
from typing import Any

import orjson
from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle

from gmlaas_shared.errors import problem

MAX_HEADER_BYTES = 64 * 2**10
MAX_PIPELINE = 32  # requests waiting behind the one being answered
LARGE_HEADERS = f"the headers are larger than the limit of {MAX_HEADER_BYTES} bytes"


class LimitedProtocol(HttpToolsProtocol):
    def __init__(self, *, receive_seconds: float, workers: int, **others: Any) -> None:
        super().__init__(**others)
        self._seconds, self._workers = receive_seconds, workers
        self._timer: asyncio.TimerHandle | None = None
        self._arriving = True
        self._header_bytes = 0  # since the last piece of a body, so trailers count too
        self._answering: RequestResponseCycle | None = None
        self._final_reply: bytes | None = None  # once set, no further request is read

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_timer()
        if self._workers > 1:
            # Else the first worker to wake often accepts a whole burst of connections, and keeps them.
            # Of 32, the busier of two workers holds 17 with this pause, and 24 or even all without it.
            time.sleep(1e-4)

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        if self._answering:  # uvicorn tells only a pipeline's last request that the client is gone
            self._answering.disconnected = True
        super().connection_lost(exc)

    def eof_received(self) -> bool:  # type: ignore[override]
        """A client that has finished sending may still be reading."""
        self._end(b"")
        return True

    def data_received(self, data: bytes | memoryview) -> None:
        if self._final_reply is not None:
            return
        self._unset_keepalive_if_required()
        self._arriving = True
        self._header_bytes += len(data)
        try:
            self.parser.feed_data(data)
        except HttpParserUpgrade as upgrade:
            return self._decline_upgrade(bytes(data[upgrade.args[0] :]))
        except HttpParserError:
            return self._refuse(400, "the request is not valid HTTP/1.1")
        if self._header_bytes > MAX_HEADER_BYTES:
            self._refuse(431, LARGE_HEADERS)
        elif self._arriving and self._timer is None:  # a request that comes in one piece needs none
            self._start_timer()

    def on_message_begin(self) -> None:
        self._arriving = True
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        if len(self.url) + sum(map(len, chain(*self.headers))) + 4 * len(self.headers) > MAX_HEADER_BYTES:
            self._refuse(431, LARGE_HEADERS)
        elif len(self.pipeline) >= MAX_PIPELINE:
            self._refuse(400, f"more than {MAX_PIPELINE} pipelined requests are waiting on this connection")
        if self._final_reply is not None:
            raise HttpParserError  # which stops the parser
        if not self.parser.should_upgrade():
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._arriving, self._header_bytes = False, 0
        if not self.parser.should_upgrade():
            self._stop_timer()
            super().on_message_complete()

    def on_response_complete(self) -> None:
        if self._final_reply is not None and not self.pipeline:
            self._close(self._final_reply)
        super().on_response_complete()

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._answering = cycle
        super()._start_asgi_task(cycle, app)

    def _decline_upgrade(self, rest: bytes) -> None:
        """The parser skips the body of a request to change protocol, and would take that body for the next
        request. So a new parser reads the request again, without its Upgrade header.
        """
        fields = [b"%b: %b\r\n" % field for field in self.headers if field[0] != b"upgrade"]
        if len(fields) == len(self.headers):
            return self._refuse(400, "CONNECT is not supported")
        method, version = self.parser.get_method(), self.parser.get_http_version().encode()
        line = b"%b %b HTTP/%b\r\n" % (method, self.url, version)
        self.parser = HttpRequestParser(self)
        self.data_received(b"".join([line, *fields, b"\r\n", rest]))

    def _start_timer(self) -> None:
        cause = f"the request did not arrive within {self._seconds:g} seconds"
        self._timer = self.loop.call_later(self._seconds, self._refuse, 408, cause)

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _refuse(self, status: int, cause: str) -> None:
        body = orjson.dumps(problem(status, cause))
        head = b"content-type: application/problem+json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n"
        self._end(STATUS_LINE[status] + head % len(body) + body)

    def _end(self, final_reply: bytes) -> None:
        """Close, but first answer the requests that came whole, as they may be charged."""
        if self._final_reply is not None:
            return
        self._final_reply, latest = final_reply, self.cycle
        if self.pipeline and latest.more_body:
            self.pipeline.popleft()
        elif latest is None or latest.more_body or latest.response_complete:
            self._close(final_reply)

    def _close(self, final_reply: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.write(final_reply)
            self.transport.close()
