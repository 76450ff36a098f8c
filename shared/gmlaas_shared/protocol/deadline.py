"""A time limit for a whole exchange.

httpx times each read alone, so a server that sends a byte now and then could hold the client for ever.
"""

import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

# The events of httpx's `trace` extension that give the connection a new socket.
NEW_SOCKET = ("connect_tcp.complete", "start_tls.complete")
CHECK_SECONDS = 0.1


class Deadline:
    """Ends a late exchange by shutting its socket down. It follows one connection, so one request at once."""

    def __init__(self) -> None:
        self._socket: socket.socket | None = None
        self._lock = threading.Lock()
        self._ends: float | None = None  # None between exchanges
        self._watching = self._passed = False

    def trace(self, event: str, info: dict[str, Any]) -> None:
        """Every request must have this as its `trace` extension."""
        if event.endswith(NEW_SOCKET):
            self._socket = info["return_value"].get_extra_info("socket")

    @contextmanager
    def within(self, seconds: float) -> Iterator[None]:
        """Raises TimeoutError for a late block, however it ended: a reply that was cut off may look whole."""
        with self._lock:
            self._ends, self._passed = time.monotonic() + seconds, False
            if not self._watching:
                threading.Thread(target=self._watch, daemon=True).start()
                self._watching = True
        try:
            yield
        except Exception:
            if not self._passed:
                raise
        finally:
            with self._lock:
                self._ends = None
        if self._passed:
            raise TimeoutError

    def _watch(self) -> None:
        """One thread lasts through a burst of requests, since starting it costs as much as a request."""
        while True:
            time.sleep(CHECK_SECONDS)
            with self._lock:
                if self._ends is None:
                    self._watching = False
                    return
                if time.monotonic() >= self._ends:
                    self._cut_off()

    def _cut_off(self) -> None:
        self._passed = True
        if self._socket:
            with suppress(OSError):  # it is closed already
                # An SSLSocket's own method drops the encryption first, while the request may be writing.
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)
