"""How long one request waits for a server that refuses it for now."""

import time
from datetime import UTC
from email.utils import parsedate_to_datetime

from gmlaas_shared.errors import Refusal, ServerError, Throttled

PATIENCE_SECONDS = 60.0  # for a server that has answered before to come back
SHORTEST_WAIT = 1.0
# The slowest rates count by the day, so an honest wait can be that long.
THROTTLED_SECONDS = 25 * 3600
# One wait is enough, unless the key is also in use elsewhere. A server has failed once it is past both.
THROTTLED_WAITS, THROTTLED_GRACE = 10, 120.0


class ThrottledTooLong(ServerError):
    """The client has stopped waiting for a key that the server throttles."""


class Waits:
    """A request that is not `patient` rides out no outage, and no throttling longer than the grace."""

    def __init__(self, patient: bool) -> None:
        self.throttled = 0.0  # seconds
        self._patient, self._throttles = patient, 0
        self._outage_ends: float | None = None

    def after(self, refusal: Refusal) -> float:
        """The seconds to wait before the next attempt, unless it is time to give up."""
        seconds = max(refusal.retry_after or 0, SHORTEST_WAIT)
        if isinstance(refusal, Throttled):
            total = self.throttled + seconds
            if total > (THROTTLED_SECONDS if self._patient else THROTTLED_GRACE):
                raise ThrottledTooLong(f"will not wait {total:,.0f} s for one reply: {refusal}")
            if self._throttles >= THROTTLED_WAITS and self.throttled >= THROTTLED_GRACE:
                raise ThrottledTooLong(f"still throttled after {self._throttles} waits: {refusal}")
            self.throttled, self._throttles = total, self._throttles + 1
            self._outage_ends = None
        else:
            self._outage_ends = self._outage_ends or time.monotonic() + self._patient * PATIENCE_SECONDS
            if time.monotonic() + seconds >= self._outage_ends:
                raise ServerError(str(refusal))
        return seconds


def retry_after(value: str) -> float | None:
    """The seconds in a Retry-After header. RFC 9110 allows a number or a date."""
    try:
        if value.isdecimal():
            return min(float(value), 1e12)
        date = parsedate_to_datetime(value)
        # The asctime form names no zone, but every HTTP date is in UTC.
        return date.replace(tzinfo=date.tzinfo or UTC).timestamp() - time.time()
    except (ValueError, OverflowError):
        return None
