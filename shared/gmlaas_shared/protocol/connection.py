"""HTTP with one server: its key, its refusals, and waiting as it says.

Nothing that the server says is trusted. Its text loses control characters and the key before it is passed on.
"""

import time
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import httpx
import orjson

from gmlaas_shared import errors
from gmlaas_shared.protocol.address import checked_url, route_to
from gmlaas_shared.protocol.deadline import Deadline
from gmlaas_shared.protocol.headers import USUAL, Redactor
from gmlaas_shared.protocol.waiting import Waits, retry_after

REPLY_SECONDS = 120.0  # for a whole exchange, however the server spaces its bytes
TIMEOUTS = httpx.Timeout(REPLY_SECONDS, connect=5.0).as_dict()
MAX_REPLY_BYTES = 8 * 2**20  # besides an answer's rows; parsing JSON can take 40 times as much memory
REFUSALS = {
    kind.status: kind for kind in (errors.Unauthorized, errors.NotFound, errors.TooLarge, errors.Invalid)
}


class Reply(NamedTuple):
    status: int
    reason: str
    headers: httpx.Headers
    body: bytes


class Found(NamedTuple):
    document: Any  # None if there is none
    absence: errors.GmlaasError | None = None  # why not


@dataclass(slots=True)
class Cost:
    """What it took to get one answer."""

    requests: int = 0  # throttled and failed attempts included
    bytes_sent: int = 0
    bytes_received: int = 0
    latency: float = 0.0  # seconds, of the attempt that was answered
    throttled: float = 0.0  # seconds spent waiting on the rate limit


class Connection:
    """The key and the headers, whose names are in lower case, go to `url` and nowhere else."""

    def __init__(
        self,
        url: str,
        key: str | None,
        on_wait: Callable[[str], None] = lambda why: None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self._headers = USUAL | ({"authorization": f"Bearer {key}"} if key else {}) | dict(headers or {})
        self._redactor, base = Redactor(self._headers), checked_url(url)
        self._base, self._route, self._deadline = str(base).rstrip("/"), route_to(base), Deadline()
        self.url = self._redactor.clean(self._base)
        self.on_wait = on_wait

    def close(self) -> None:
        self._route.close()

    def json(self, method: str, path: str, document: Any = None, *, patient: bool = False) -> Any:
        body = b"" if document is None else orjson.dumps(document)
        return self._document(path, self.exchange(method, path, body, {}, patient=patient)[0])

    def optional(self, path: str) -> Found:
        """The JSON of a route that a server may lack. A gateway may hide it behind any status, or a page."""
        reply = self.exchange("GET", path, b"", {}, patient=False, any_status=True)[0]
        if not 200 <= reply.status < 300:
            return Found(None, self._redacted(self._error(reply)))
        try:
            return Found(self._document(path, reply))
        except errors.ServerError as error:
            return Found(None, error)

    def exchange(
        self,
        method: str,
        path: str,
        body: bytes,
        headers: dict[str, str],
        *,
        patient: bool,
        room: int = 0,
        any_status: bool = False,
    ) -> tuple[Reply, Cost]:
        """The reply to a request, after any `Waits`. It may be `room` bytes longer than other replies."""
        cost, waits, headers = Cost(), Waits(patient), self._headers | headers
        try:
            while True:
                try:
                    reply = self._attempt(method, path, body, headers, MAX_REPLY_BYTES + room, cost)
                    if 200 <= reply.status < 300 or (any_status and reply.status != 429):
                        return reply, cost
                    raise self._error(reply)
                except (errors.Throttled, errors.Unavailable) as refusal:
                    why = "throttled" if isinstance(refusal, errors.Throttled) else "server unavailable"
                    seconds, cost.throttled = waits.after(refusal), waits.throttled
                self.on_wait(f"{why}, waiting {seconds:.0f} s")
                time.sleep(seconds)
        except errors.GmlaasError as error:
            raise self._redacted(error) from None

    def fault(self, what: str) -> errors.ServerError:
        """An error about what the server did, which may quote it."""
        return errors.ServerError(self._redactor.message(f"{self.url} {what}"))

    def _redacted(self, error: errors.GmlaasError) -> errors.GmlaasError:
        return type(error)(self._redactor.message(str(error)))

    def _document(self, path: str, reply: Reply) -> Any:
        try:
            return self._redactor.clean(orjson.loads(reply.body))
        except (orjson.JSONDecodeError, RecursionError):
            raise self.fault(f"did not answer {path} with JSON") from None

    def _attempt(
        self, method: str, path: str, body: bytes, headers: dict[str, str], limit: int, cost: Cost
    ) -> Reply:
        cost.requests += 1
        cost.bytes_sent += len(body)
        began = time.perf_counter()
        try:
            with self._deadline.within(REPLY_SECONDS):
                reply = self._send(method, path, body, headers, limit)
        except (TimeoutError, httpx.ReadTimeout, httpx.WriteTimeout):
            late = f"{self.url} did not finish its reply within {REPLY_SECONDS:g} s"
            raise errors.Unavailable(late) from None
        except (httpx.TransportError, httpx.InvalidURL, ValueError, OverflowError) as error:
            # httpx quotes the bytes that it could not parse, where escapes could disguise the key.
            cause = str(error).partition(": bytearray(")[0] or type(error).__name__
            raise errors.Unavailable(f"cannot reach {self.url}: {cause}") from None
        cost.latency = time.perf_counter() - began
        cost.bytes_received += len(reply.body)
        encoding = reply.headers.get("content-encoding", "identity")
        if 200 <= reply.status < 300 and encoding.lower() != "identity":
            raise self.fault(f"sent a compressed reply, which was not asked for: {encoding}")
        return reply

    def _send(self, method: str, path: str, body: bytes, headers: dict[str, str], limit: int) -> Reply:
        """The body is read as it came, never decompressed, so `limit` bounds the memory that it takes."""
        extensions = {"timeout": TIMEOUTS, "trace": self._deadline.trace}
        request = httpx.Request(
            method, self._base + path, headers=headers, content=body, extensions=extensions
        )
        content = bytearray()
        with closing(self._route.handle_request(request)) as response:
            for piece in response.iter_raw():
                content += piece
                if len(content) > limit:
                    raise self.fault(f"sent a reply of over {limit:,} bytes")
        return Reply(response.status_code, response.reason_phrase, response.headers, bytes(content))

    def _error(self, reply: Reply) -> errors.GmlaasError:
        status, (detail, kind) = reply.status, stated_cause(reply.body)
        if 300 <= status < 400:
            detail = f"a redirect, which is not followed, to {reply.headers.get('location')}"
        message = f"{self.url} answered {status}: {detail or reply.reason}"
        if kind == errors.BudgetSpent.type:
            return errors.BudgetSpent(message)
        if kind == errors.Flagged.type:  # not by status, since a gateway's 403 means something else
            return errors.Flagged(message)
        if status in (429, 502, 503, 504):
            passing = errors.Throttled if status == 429 else errors.Unavailable
            return passing(message, retry_after=retry_after(reply.headers.get("retry-after", "").strip()))
        return REFUSALS.get(status, errors.ServerError)(message)


def stated_cause(body: bytes) -> tuple[str, object]:
    """What an error's body says, and its problem type. Both are the server's own text."""
    try:
        document = orjson.loads(body)
        cause = document.get("error") or document.get("detail") or document.get("message") or ""
        return str(cause), document.get("type")
    except (ValueError, AttributeError, RecursionError):
        return "", None
