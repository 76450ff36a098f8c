"""The metering script's reply, and what it means for the client."""

import math
from typing import Any, NamedTuple

from gmlaas_server.limits import OFF
from gmlaas_shared import errors

BAD_KEY = "the API key is unknown or revoked"
EXPIRED = "the API key has expired"
FLAGGED = (
    "this key is flagged, because its inputs were unlike the data that the model is meant for; "
    "nothing was charged. Contact the operator to have it cleared"
)


class Receipt(NamedTuple):
    verdict: str
    rate: float = OFF
    start: int = 0  # the key's count before this request was first charged
    spent: int = 0  # of the budget, by now
    budget: int = OFF
    tokens: int = 0
    burst: int = OFF
    standing: int = 0  # of the key when this request was first charged; never shown to the client
    marks: str = ""  # how far each defense's records reached then
    retried: int = 0  # whether it had been paid for before
    monthly: int = 0  # whether the budget is
    hour: int = 0  # of the charge, since 1970
    wait_ms: int = 0  # if it was throttled

    @classmethod
    def of(cls, verdict: str, rate: str, *others: Any) -> "Receipt":
        return cls(verdict, float(rate), *others)  # Redis would round a number

    @property
    def flagged(self) -> bool:
        return self.standing == 1

    @property
    def trusted(self) -> bool:
        return self.standing == 2

    @property
    def remaining(self) -> int:
        return max(0, self.budget - self.spent)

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

    def raise_if_refused(self, rows: int, model: str) -> None:
        if self.verdict != "ok":
            refusal = self._refusal(rows, model)
            refusal.headers = self.headers(refusal.retry_after)
            raise refusal

    def _refusal(self, rows: int, model: str) -> errors.Refusal:
        match self.verdict:
            case "unauthorized":
                return errors.Unauthorized(BAD_KEY)
            case "expired":
                return errors.Unauthorized(EXPIRED)
            case "model":
                return no_such_model(model)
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
                when = " this month (UTC)" * self.monthly
                return errors.BudgetSpent(f"the key has {left}{when}; the request needs {rows}")
            case "work":
                cause = "over the limit on work: send fewer nodes and edges, or more targets for each graph"
            case "total":
                cause = "over this key's share of the rate limit on all keys together"
            case _:
                cause = f"over the rate limit of {self.rate:g} queries/s"
        return errors.Throttled(cause, retry_after=self.wait_ms / 1000)


def no_such_model(name: str) -> errors.NotFound:
    """Also for one that the key may not use, of which it should learn nothing."""
    return errors.NotFound(f"there is no model named {name!r:.80}; GET /v1/models lists them")
