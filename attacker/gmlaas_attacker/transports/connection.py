"""HTTP with one server: its key, its refusals, and waiting as it says.

Nothing that the server says is trusted. Its text loses control characters and the key before it is passed on.
"""

import re
import time
from collections.abc import Callable
from contextlib import closing
from typing import Any, NamedTuple

import httpx
import orjson

from gmlaas_attacker.oracle import Cost
from gmlaas_attacker.transports.address import GMLAAS_KEY, checked_url, route_to
from gmlaas_attacker.transports.deadline import Deadline
from gmlaas_attacker.transports.waiting import Waits, retry_after
from gmlaas_shared import errors

REPLY_SECONDS = 120.0  # for a whole exchange, however the server spaces its bytes
TIMEOUTS = httpx.Timeout(REPLY_SECONDS, connect=5.0).as_dict()
HEADERS = {"user-agent": "gmlaas", "accept-encoding": "identity"}
MAX_REPLY_BYTES = 8 * 2**20  # besides an answer's rows; parsing JSON can take 40 times as much memory
MAX_MESSAGE = 500
SHORTEST_SECRET = 8  # a shorter key is a placeholder, which may occur in any text
HIDDEN = "[key]"
# C0 and C1 controls drive terminals, and the rest break or reorder lines.
CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
REFUSALS = {
    kind.status: kind for kind in (errors.Unauthorized, errors.NotFound, errors.TooLarge, errors.Invalid)
}


class Reply(NamedTuple):
    status: int
    reason: str
    headers: httpx.Headers
    body: bytes


class Connection:
    """The key goes to `url` and nowhere else."""

    def __init__(self, url: str, key: str | None, on_wait: Callable[[str], None] = lambda why: None) -> None:
        self._secret = key if key and len(key) >= SHORTEST_SECRET else None
        self._headers = HEADERS | ({"authorization": f"Bearer {key}"} if key else {})
        base = checked_url(url)
        self._base, self._route, self._deadline = str(base).rstrip("/"), route_to(base), Deadline()
        self.url = self._clean(self._base)
        self.on_wait = on_wait

    def close(self) -> None:
        self._route.close()

    def json(self, method: str, path: str, document: Any = None, *, patient: bool = False) -> Any:
        body = b"" if document is None else orjson.dumps(document)
        try:
            return self._clean(orjson.loads(self.exchange(method, path, body, {}, patient=patient)[0].body))
        except (orjson.JSONDecodeError, RecursionError):
            raise self.fault(f"did not answer {path} with JSON") from None

    def exchange(
        self, method: str, path: str, body: bytes, headers: dict[str, str], *, patient: bool, room: int = 0
    ) -> tuple[Reply, Cost]:
        """The reply to a request, after any `Waits`. It may be `room` bytes longer than other replies."""
        cost, waits, headers = Cost(), Waits(patient), self._headers | headers
        try:
            while True:
                try:
                    return self._attempt(method, path, body, headers, MAX_REPLY_BYTES + room, cost), cost
                except (errors.Throttled, errors.Unavailable) as refusal:
                    why = "throttled" if isinstance(refusal, errors.Throttled) else "server unavailable"
                    seconds, cost.throttled = waits.after(refusal), waits.throttled
                self.on_wait(f"{why}, waiting {seconds:.0f} s")
                time.sleep(seconds)
        except errors.GmlaasError as error:
            raise type(error)(self._message(str(error))) from None

    def fault(self, what: str) -> errors.ServerError:
        """An error about what the server did, which may quote it."""
        return errors.ServerError(self._message(f"{self.url} {what}"))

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
        if not 200 <= reply.status < 300:
            raise self._error(reply)
        if (encoding := reply.headers.get("content-encoding", "identity")).lower() != "identity":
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
        status = reply.status
        try:
            document = orjson.loads(reply.body)
            detail = str(document.get("error") or document.get("detail") or reply.reason)
            kind = document.get("type")
        except (ValueError, AttributeError, RecursionError):
            detail, kind = reply.reason, None
        if 300 <= status < 400:
            detail = f"a redirect, which is not followed, to {reply.headers.get('location')}"
        message = f"{self.url} answered {status}: {detail}"
        if kind == errors.BudgetSpent.type:
            return errors.BudgetSpent(message)
        if kind == errors.Flagged.type:  # not by status, since a gateway's 403 means something else
            return errors.Flagged(message)
        if status in (429, 502, 503, 504):
            passing = errors.Throttled if status == 429 else errors.Unavailable
            return passing(message, retry_after=retry_after(reply.headers.get("retry-after", "").strip()))
        return REFUSALS.get(status, errors.ServerError)(message)

    def _message(self, text: str) -> str:
        """Cut last, since half a key would not be recognised."""
        return GMLAAS_KEY.sub(HIDDEN, self._clean(text))[:MAX_MESSAGE]

    def _clean(self, value: Any) -> Any:
        """Text, or each text in a JSON document."""
        if isinstance(value, str):
            text = CONTROLS.sub("", value)
            return text.replace(self._secret, HIDDEN) if self._secret else text
        if isinstance(value, dict):
            return {name: self._clean(item) for name, item in value.items()}
        return [self._clean(item) for item in value] if isinstance(value, list) else value
