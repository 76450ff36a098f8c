"""HTTP by hand, for what a client library would not send."""

import http.client
import json
import re
import socket


class Raw:
    """A request sent by hand, a part at a time."""

    def __init__(self, server, start=b""):
        self.socket = socket.create_connection(("127.0.0.1", server.port), timeout=90)
        self.socket.sendall(start)

    def reply(self):
        reply = http.client.HTTPResponse(self.socket)
        reply.begin()
        return reply.status, reply.getheader("retry-after"), json.loads(reply.read())

    def is_admitted(self):
        """The server asks for the body only once the request has its place in the queue."""
        admitted = self.socket.recv(12, socket.MSG_PEEK | socket.MSG_WAITALL) == b"HTTP/1.1 100"
        return admitted and self.socket.recv(100).endswith(b"\r\n\r\n")

    def statuses(self):
        """Of every reply until the server closes the connection."""
        with self.socket.makefile("rb") as stream:
            return [int(status) for status in re.findall(rb"HTTP/1\.1 (\d{3}) ", stream.read())]


def get(path="/v2/health/live", fields=""):
    return f"GET {path} HTTP/1.1\r\nHost: x\r\n{fields}\r\n".encode()


def post(key, fields="", body=b'{"nodes": [0]}'):
    fields += f"Host: x\r\nAuthorization: Bearer {key}\r\nContent-Length: {len(body)}\r\n"
    return f"POST /v1/models/digits/predict HTTP/1.1\r\n{fields}\r\n".encode() + body
