"""A time limit for a whole exchange.

httpx times each read alone, so a server that sends a byte now and then could hold the client for ever.
"""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

# The events of httpx's `trace` extension that give the connection a new socket.
NEW_SOCKET = ("connect_tcp.complete", "start_tls.complete")


class Deadline:
    """Ends a late exchange by shutting its socket down. It follows one connection, so one request at once."""

    def __init__(self) -> None:
        self._socket: socket.socket | None = None
        self._passed = False

    def trace(self, event: str, info: dict[str, Any]) -> None:
        """Every request must have this as its `trace` extension."""
        if event.endswith(NEW_SOCKET):
            self._socket = info["return_value"].get_extra_info("socket")
            if self._passed:
                self._cut_off()

    @contextmanager
    def within(self, seconds: float) -> Iterator[None]:
        """Raises TimeoutError for a late block, however it ended: a reply that was cut off may look whole."""
        self._passed = False
        timer = threading.Timer(seconds, self._cut_off)
        timer.daemon = True
        timer.start()
        try:
            yield
        except Exception:
            if not self._passed:
                raise
        finally:
            timer.cancel()
        if self._passed:
            raise TimeoutError

    def _cut_off(self) -> None:
        self._passed = True
        if self._socket:
            with suppress(OSError):  # it is closed already
                # An SSLSocket's own method drops the encryption first, while the request may be writing.
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)
