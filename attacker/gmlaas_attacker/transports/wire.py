"""Single HTTP requests to one server, bounded in time and size.

`http.client` follows no redirect, keeps no cookie and decompresses nothing. It also takes a third of httpx's
time per request, which counts in attacks that send thousands of small ones.
"""

import base64
import http.client
import io
import re
import selectors
import socket
import ssl
import time
import urllib.request
from contextlib import suppress
from typing import Any, NamedTuple

import httpx

from gmlaas_shared.errors import GmlaasError, ServerError, Unavailable

REPLY_SECONDS = 120.0  # for a whole exchange, however the server spaces its bytes
CONNECT_SECONDS = 5.0
PORTS = {"http": 80, "https": 443}
GMLAAS_KEY = re.compile(r"gml_[\w-]{12,}", re.IGNORECASE)  # or the start of one


class Reply(NamedTuple):
    status: int
    reason: str
    headers: http.client.HTTPMessage
    body: bytes


class Wire:
    def __init__(self, url: str) -> None:
        base = _parsed(url)
        self.url, self._prefix = str(base).rstrip("/"), base.raw_path.decode().rstrip("/")
        self._http = _connection(base)
        self._socket: socket.socket | None = None

    def close(self) -> None:
        self._http.close()
        if self._socket:
            self._socket.close()
            self._socket = None

    def send(self, method: str, path: str, body: bytes, headers: dict[str, str], limit: int) -> Reply:
        """The reply, of at most `limit` bytes."""
        reusable = False
        try:
            self._http.sock = _Exchange(self._connected(), limit)
            self._http.request(method, self._prefix + path, body or None, headers | {"user-agent": "gmlaas"})
            with self._http.getresponse() as response:
                content = b"".join(iter(lambda: response.read(2**20), b""))
            if response.length:
                raise http.client.IncompleteRead(content, response.length)
            reusable = not response.will_close
        except _TooLong:
            raise ServerError(f"{self.url} sent a reply of over {limit:,} bytes") from None
        except (OSError, ValueError, OverflowError, http.client.HTTPException) as error:
            if isinstance(error, TimeoutError) and self._socket:
                raise Unavailable(f"{self.url} did not finish its reply within {REPLY_SECONDS:g} s") from None
            raise Unavailable(f"cannot reach {self.url}: {str(error) or type(error).__name__}") from None
        finally:
            if not reusable:
                self.close()
        return Reply(response.status, response.reason, response.headers, content)

    def _connected(self) -> socket.socket:
        if self._socket:
            with selectors.DefaultSelector() as selector:
                selector.register(self._socket, selectors.EVENT_READ)
                if not selector.select(0):  # or else the server has closed the idle connection
                    return self._socket
            self.close()
        self._http.connect()
        connected: socket.socket = self._http.sock
        self._socket = connected
        return connected


class _TooLong(Exception):
    pass


class _Exchange(io.RawIOBase):
    """Stands in for the socket during one request, whose own timeout would count each read alone."""

    def __init__(self, connected: socket.socket, limit: int) -> None:
        self._socket, self._room, self._deadline = connected, limit, time.monotonic() + REPLY_SECONDS
        self._request: list[bytes] = []

    def sendall(self, data: bytes) -> None:
        self._request.append(data)

    def makefile(self, mode: str) -> io.BufferedReader:
        """Send the request, in one piece so that the server wakes once, and give the reply."""
        unsent = memoryview(b"".join(self._request))
        with suppress(ConnectionError, ssl.SSLEOFError):  # a server may refuse before it has read all
            while unsent:
                unsent = unsent[self._in_time().send(unsent) :]
        return io.BufferedReader(self)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._in_time().recv_into(buffer)
        self._room -= count
        if self._room < 0:
            raise _TooLong
        return count

    def close(self) -> None:
        """The socket is the `Wire`'s to close."""

    def _in_time(self) -> socket.socket:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError
        self._socket.settimeout(left)
        return self._socket


def _parsed(url: str) -> httpx.URL:
    """No message quotes the URL, which may hold a key."""
    try:
        base = httpx.URL(url)
        usable = base.scheme in PORTS and base.host and 0 <= (base.port or 0) < 2**16
    except (httpx.InvalidURL, ValueError):
        usable = False
    if not usable:
        raise GmlaasError("the server URL must be like http://HOST:PORT or https://HOST")
    if base.userinfo or "?" in url or "#" in url or GMLAAS_KEY.search(url):
        raise GmlaasError(
            "the server URL must not hold a key, a user, a query or a fragment; "
            "give the key in its environment variable or in a file"
        )
    return base


def _connection(base: httpx.URL) -> http.client.HTTPConnection:
    """Only HTTPS goes through a proxy, which then sees no header. With plain HTTP it would read the key."""
    if base.scheme == "http":
        return http.client.HTTPConnection(*_address(base), timeout=CONNECT_SECONDS)
    proxy, context = _proxy(base.host), httpx.create_ssl_context()
    connection = http.client.HTTPSConnection(
        *_address(proxy or base), timeout=CONNECT_SECONDS, context=context
    )
    if proxy:
        login = base64.b64encode(f"{proxy.username}:{proxy.password}".encode()).decode()
        headers = {"proxy-authorization": f"Basic {login}"} if proxy.userinfo else {}
        connection.set_tunnel(*_address(base), headers)
    return connection


def _proxy(host: str) -> httpx.URL | None:
    named = urllib.request.getproxies().get("https")
    if not named or host in ("127.0.0.1", "localhost", "::1") or urllib.request.proxy_bypass(host):
        return None
    with suppress(httpx.InvalidURL):
        if (proxy := httpx.URL(named if "://" in named else f"http://{named}")).scheme == "http":
            return proxy
    raise GmlaasError("cannot use the proxy in HTTPS_PROXY: it must be an http:// URL")


def _address(url: httpx.URL) -> tuple[str, int]:
    return url.raw_host.decode(), url.port or PORTS[url.scheme]
