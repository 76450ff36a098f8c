"""What an operator may set on a key, and how its account stores it."""

import re
from datetime import UTC, datetime
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, Field, PlainValidator, StrictBool

from gmlaas_server.limits import OFF, RateText, Size, parse_budget, parse_rate

SECONDS = {"s": 1, "min": 60, "h": 3600, "d": 86400}


def expiry(text: str, now: int) -> int | None:
    """The Unix time that `text` means."""
    if text == "never":
        return None
    if match := re.fullmatch(rf"([0-9]{{1,6}})({'|'.join(SECONDS)})", text):
        return now + int(match[1]) * SECONDS[match[2]]
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise ValueError(
            f"expected never, a time from now such as 30d (in {', '.join(SECONDS)}), "
            "or a date such as 2030-01-31"
        ) from None
    if not 1970 < moment.year < 5000:
        raise ValueError(f"the year {moment.year} is out of range")
    return int(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp())


def _checked_expiry(text: str) -> str:
    expiry(text, now=0)
    return text


BudgetText = Annotated[str, PlainValidator(lambda given: parse_budget(given).text, int | str)]


class KeyChanges(BaseModel, extra="forbid"):
    """What is left out stays as it is. With null, a limit follows the server's."""

    # No control characters, so that a name cannot drive the terminal that lists it.
    name: str = Field(default="client", min_length=1, max_length=100, pattern=r"^[^\x00-\x1f\x7f-\x9f]*$")
    budget: BudgetText | None = Field(default=None, description="Queries: N, N/month or off.")
    rate: RateText | None = Field(default=None, description="Queries: N/s, N/min, N/h, N/day or off.")
    burst: Size | None = None
    expires: Annotated[str, AfterValidator(_checked_expiry)] | None = Field(
        default=None, description="Such as 30d, 12h, 2030-01-31 (at its start, in UTC) or never."
    )
    models: list[str] | None = Field(default=None, min_length=1, description="null for all.")
    trusted: StrictBool = Field(default=False, description="No defense judges it or alters its answers.")

    def stored(self, now: int) -> dict[str, Any]:
        """The account's fields that change. One that is None is deleted."""
        budget = None if self.budget is None else parse_budget(self.budget)
        limit = None if self.rate is None else parse_rate(self.rate) or (OFF, OFF)
        fields: dict[str, dict[str, Any]] = {
            "name": {"name": self.name},
            "budget": {
                "budget": budget and (OFF if budget.queries is None else budget.queries),
                "monthly": budget and int(budget.monthly),
            },
            "rate": {"rate": limit and limit[0], "burst": limit and limit[1]},
            "burst": {"own_burst": self.burst},
            "expires": {"expires": self.expires and expiry(self.expires, now)},
            "models": {"models": self.models and ",".join(sorted(set(self.models)))},
            "trusted": {"trusted": 1 if self.trusted else None},
        }
        return {field: value for given in self.model_fields_set for field, value in fields[given].items()}
