"""The metering script's reply, and what it means for the client."""

import math
from typing import Any, NamedTuple

from gmlaas_shared import errors

OFF = -1  # a budget, rate or burst that is not limited
BAD_KEY = "the API key is unknown or revoked"
FLAGGED = (
    "this key is flagged, because its inputs were unlike the data that the model is meant for; "
    "nothing was charged. Contact the operator to have it cleared"
)


class Receipt(NamedTuple):
    verdict: str
    rate: float = OFF
    start: int = 0  # the key's count before this request was first charged
    queries: int = 0
    budget: int = OFF
    tokens: int = 0
    burst: int = OFF
    flagged: int = 0  # as the key stood when this request was first charged; never shown to the client
    marks: str = ""  # how far each defense's records reached then
    retried: int = 0  # whether it had been paid for before

    @classmethod
    def of(cls, verdict: str, rate: str, *others: Any) -> "Receipt":
        return cls(verdict, float(rate), *others)  # Redis would round a number

    @property
    def remaining(self) -> int:
        return max(0, self.budget - self.queries)

    def headers(self, retry_after: float | None = None) -> dict[str, str]:
        """The IETF RateLimit fields, counted in queries. `t` should not outlast a Retry-After."""
        policy, state = [], []
        if self.rate != OFF:
            policy.append(f'"rate";q={self.burst};w={max(1, round(self.burst / self.rate))}')
            seconds = (self.burst - self.tokens) / self.rate if retry_after is None else retry_after
            state.append(f'"rate";r={self.tokens};t={math.ceil(seconds)}')
        if self.budget != OFF:
            policy.append(f'"budget";q={self.budget}')
            state.append(f'"budget";r={self.remaining}')
        return {"ratelimit-policy": ", ".join(policy), "ratelimit": ", ".join(state)} if policy else {}

    def raise_if_refused(self, rows: int) -> None:
        if self.verdict != "ok":
            refusal = self._refusal(rows)
            refusal.headers = self.headers(refusal.retry_after)
            raise refusal

    def _refusal(self, rows: int) -> errors.Refusal:
        match self.verdict:
            case "unauthorized":
                return errors.Unauthorized(BAD_KEY)
            case "blocked":
                return errors.Flagged(FLAGGED)
            case "conflict":
                return errors.Invalid(
                    "this Idempotency-Key was already used for a different request or model"
                )
            case "too-large":
                return errors.TooLarge(f"{rows} queries can never fit the rate limit's burst of {self.burst}")
            case "budget":
                left = f"{self.remaining} of its budget of {self.budget} queries left"
                return errors.BudgetSpent(f"the key has {left}; the request needs {rows}")
            case _:
                wait = (rows - self.tokens) / self.rate
                return errors.Throttled(f"over the rate limit of {self.rate:g} queries/s", retry_after=wait)
