"""A loopback listener that answers as a test tells it to, and a clock that makes waiting free."""

import json
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Request:
    method: str
    path: str
    headers: Message
    body: bytes


@dataclass
class Listener:
    url: str
    requests: list[Request] = field(default_factory=list)


def reply(document, status=200, **headers):
    """A whole response. Bytes go as they are, and anything else as JSON."""
    body = document if isinstance(document, bytes) else json.dumps(document).encode()
    lines = [f"{name.replace('_', '-')}: {value}\r\n" for name, value in headers.items()]
    head = f"HTTP/1.1 {status} Whatever\r\nContent-Length: {len(body)}\r\nConnection: close\r\n"
    return [(head + "".join(lines) + "\r\n").encode() + body]


@contextmanager
def listening(respond, host="127.0.0.1", tls=None):
    """`respond(request)` gives the pieces of raw bytes to send before the connection is closed."""

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            listener.requests.append(request := Request(self.command, self.path, self.headers, body))
            with suppress(OSError):
                for piece in respond(request):
                    self.wfile.write(piece)

        do_GET = do_POST = do_CONNECT = answer

    with ThreadingHTTPServer((host, 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        listener = Listener(f"{'https' if tls else 'http'}://{host}:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=[0.005]).start()
        try:
            yield listener
        finally:
            server.shutdown()


class Clock:
    """Stands in for the `time` module."""

    def __init__(self):
        self.waits = []

    def sleep(self, seconds):
        self.waits.append(seconds)

    def time(self):
        return 1.7e9 + sum(self.waits)

    monotonic = perf_counter = time

    @classmethod
    def of_the_client(cls, monkeypatch):
        clock = cls()
        for module in ("connection", "waiting"):
            monkeypatch.setattr(f"gmlaas_shared.protocol.{module}.time", clock)
        return clock
