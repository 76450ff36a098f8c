"""Single HTTP requests to one server, bounded in time and size."""

import re
import socket
import threading
import urllib.request
from contextlib import closing, suppress
from typing import Any

import httpx

from gmlaas_shared.errors import GmlaasError, ServerError, Unavailable

REPLY_SECONDS = 120.0  # for a whole exchange, however the server spaces its bytes
CONNECT_SECONDS = 5.0
GMLAAS_KEY = re.compile(r"gml_[\w-]{12,}", re.IGNORECASE)  # or the start of one


class Wire:
    """Uses httpx's bare transport, which follows no redirect, keeps no cookie and logs no reply."""

    def __init__(self, url: str) -> None:
        base = _parsed(url)
        self.url = str(base).rstrip("/")
        secure = base.scheme == "https"
        try:
            # Loading the certificates takes 20 ms for each key, and plain HTTP has no use for them.
            self._transport = httpx.HTTPTransport(verify=secure, proxy=_tunnel(base.host) if secure else None)
        except (ValueError, ImportError, httpx.InvalidURL):
            raise GmlaasError("cannot use the proxy in HTTPS_PROXY: it must be an http:// URL") from None
        self._socket: socket.socket | None = None

    def close(self) -> None:
        self._transport.close()

    def send(
        self, method: str, path: str, body: bytes, headers: dict[str, str], limit: int
    ) -> tuple[httpx.Response, bytes]:
        """The response, and its body of at most `limit` bytes, which is never decompressed."""
        headers = headers | {"accept-encoding": "identity", "user-agent": "gmlaas"}
        timeouts = httpx.Timeout(REPLY_SECONDS, connect=CONNECT_SECONDS).as_dict()
        extensions = {"timeout": timeouts, "trace": self._trace}
        request = httpx.Request(method, self.url + path, content=body, headers=headers, extensions=extensions)
        # httpx times each read alone, so a server that drips bytes would hold it for ever.
        late, reply = threading.Event(), bytearray()
        watchdog = threading.Timer(REPLY_SECONDS, self._hang_up, [late])
        watchdog.daemon = True
        watchdog.start()
        try:
            with closing(self._transport.handle_request(request)) as response:
                for chunk in response.iter_raw():
                    reply += chunk
                    if len(reply) > limit:
                        raise ServerError(f"{self.url} sent a reply of over {limit:,} bytes")
        except httpx.TransportError as error:
            if not late.is_set():
                raise Unavailable(f"cannot reach {self.url}: {str(error) or type(error).__name__}") from None
        finally:
            watchdog.cancel()
        if late.is_set():
            raise Unavailable(f"{self.url} did not finish its reply within {REPLY_SECONDS:g} s")
        return response, bytes(reply)

    def _trace(self, event: str, info: dict[str, Any]) -> None:
        if event.endswith(("connect_tcp.complete", "start_tls.complete")):
            self._socket = info["return_value"].get_extra_info("socket")

    def _hang_up(self, late: threading.Event) -> None:
        late.set()
        if self._socket:
            with suppress(OSError):  # already closed
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)  # beneath TLS, which is in use


def _parsed(url: str) -> httpx.URL:
    """No message quotes the URL, which may hold a key."""
    try:
        base = httpx.URL(url)
        usable = base.scheme in ("http", "https") and base.host and 0 <= (base.port or 0) < 2**16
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


def _tunnel(host: str) -> str | None:
    """The proxy for HTTPS, which sees no header. One for plain HTTP would read the key, so none is used."""
    if host in ("127.0.0.1", "localhost", "::1") or urllib.request.proxy_bypass(host):
        return None
    proxy = urllib.request.getproxies().get("https")
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy
