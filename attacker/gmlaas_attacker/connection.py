"""HTTP with one server: its key, its refusals, and waiting as it says."""

import time
from collections.abc import Callable
from email.utils import parsedate_to_datetime
from typing import Any

import httpx
import orjson

from gmlaas_attacker.oracle import Cost
from gmlaas_shared import errors

PATIENCE_SECONDS = 60.0  # for a server that has answered before to come back
MAX_THROTTLES = 100  # in a row, each after waiting as long as the server asked
MAX_REPLY_BYTES = 256 * 2**20
RETRY_SECONDS = 1.0
REFUSALS = {
    kind.status: kind for kind in (errors.Unauthorized, errors.NotFound, errors.TooLarge, errors.Invalid)
}


class Connection:
    """Redirects are never followed, so the key goes to `url` and nowhere else."""

    def __init__(self, url: str, key: str | None, on_wait: Callable[[str], None] = lambda why: None) -> None:
        try:
            base = httpx.URL(url)
        except httpx.InvalidURL as error:
            raise errors.GmlaasError(f"bad server URL: {error}") from None
        if base.scheme not in ("http", "https") or not base.host:
            raise errors.GmlaasError("the server URL must start with http:// or https://")
        self.url = str(base.copy_with(userinfo=b"")).rstrip("/")
        self.on_wait = on_wait
        headers = {"accept-encoding": "identity"} | ({"authorization": f"Bearer {key}"} if key else {})
        self._client = httpx.Client(
            base_url=base,
            headers=headers,
            timeout=httpx.Timeout(120, connect=5),
            trust_env=base.host not in ("127.0.0.1", "localhost", "::1"),  # a proxy cannot reach these
        )

    def close(self) -> None:
        self._client.close()

    def json(self, method: str, path: str, document: Any = None, *, patience: float = 0) -> Any:
        body = b"" if document is None else orjson.dumps(document)
        try:
            return orjson.loads(self.exchange(method, path, body, {}, patience=patience)[0])
        except orjson.JSONDecodeError:
            raise errors.ServerError(f"{self.url}{path} did not answer with JSON") from None

    def exchange(
        self, method: str, path: str, body: bytes, headers: dict[str, str], *, patience: float
    ) -> tuple[bytes, httpx.Headers, Cost]:
        """The reply to a request. Throttling is waited out, and an outage for `patience` seconds."""
        cost, throttles, deadline = Cost(), 0, None
        while True:
            try:
                return *self._attempt(method, path, body, headers, cost), cost
            except errors.Throttled as error:
                if (throttles := throttles + 1) > MAX_THROTTLES:
                    raise errors.ServerError(
                        f"still throttled after {MAX_THROTTLES} waits: {error}"
                    ) from None
                cost.throttled += self._wait("throttled", error.retry_after)
                deadline = None
            except errors.Unavailable as error:
                deadline = deadline or time.monotonic() + patience
                if time.monotonic() + (error.retry_after or 0) >= deadline:
                    raise errors.ServerError(str(error)) from None
                self._wait("server unavailable", error.retry_after)

    def _wait(self, why: str, seconds: float | None) -> float:
        seconds = RETRY_SECONDS if seconds is None else seconds
        self.on_wait(f"{why}, waiting {seconds:.0f} s")
        time.sleep(seconds)
        return seconds

    def _attempt(
        self, method: str, path: str, body: bytes, headers: dict[str, str], cost: Cost
    ) -> tuple[bytes, httpx.Headers]:
        cost.requests += 1
        cost.bytes_sent += len(body)
        began, reply = time.perf_counter(), bytearray()
        try:
            with self._client.stream(method, path, content=body, headers=headers) as response:
                for chunk in response.iter_raw():
                    reply += chunk
                    if len(reply) > MAX_REPLY_BYTES:
                        raise errors.ServerError(f"{self.url} sent a reply of over {MAX_REPLY_BYTES} bytes")
        except httpx.TransportError as error:
            raise errors.Unavailable(f"cannot reach {self.url}: {error or type(error).__name__}") from None
        cost.latency = time.perf_counter() - began
        cost.bytes_received += len(reply)
        if not response.is_success:
            raise self._error(response, bytes(reply))
        return bytes(reply), response.headers

    def _error(self, response: httpx.Response, reply: bytes) -> errors.GmlaasError:
        status = response.status_code
        try:
            document = orjson.loads(reply)
            detail, kind = str(document["error"]), document.get("type")
        except (ValueError, KeyError, TypeError):
            detail, kind = response.reason_phrase, None
        if response.is_redirect:
            detail = f"a redirect to {response.headers.get('location')}, which is not followed"
        message = f"{self.url} answered {status}: " + "".join(filter(str.isprintable, detail[:500]))
        if kind == errors.BudgetSpent.type:
            return errors.BudgetSpent(message)
        if status in (429, 502, 503, 504):
            passing = errors.Throttled if status == 429 else errors.Unavailable
            return passing(message, retry_after=_retry_after(response.headers.get("retry-after", "")))
        return REFUSALS[status](message) if status in REFUSALS else errors.ServerError(message)


def _retry_after(value: str) -> float | None:
    """RFC 9110 allows seconds or a date."""
    try:
        seconds = int(value) if value.isdecimal() else parsedate_to_datetime(value).timestamp() - time.time()
    except ValueError:
        return None
    return min(max(0, seconds), 7 * 86400)
