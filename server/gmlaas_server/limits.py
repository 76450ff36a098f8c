"""Rates and budgets, as owners write them."""

import re
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, Field

SECONDS = {"s": 1, "min": 60, "h": 3600, "day": 86400}
BURST_SECONDS = 15  # at the default rate, room for any neighbourhood of a 15,000-node graph
MONTHLY = "/month"
MAX_COUNT = 10**14  # counts pass through Lua, whose numbers are doubles
OFF = -1  # in the store, a budget, rate or burst that is not limited


class Rate(NamedTuple):
    per_second: float
    burst: int

    @property
    def text(self) -> str:
        """What `parse_rate` made it from. The burst of a rate per minute or longer is its count."""
        for unit, seconds in SECONDS.items():
            if round(self.burst / self.per_second) == seconds:
                return f"{self.burst}/{unit}"
        return f"{self.per_second:.0f}/s"


def parse_rate(text: str) -> Rate | None:
    if text == "off":
        return None
    match = re.fullmatch(rf"([1-9][0-9]{{0,11}})/({'|'.join(SECONDS)})", text)
    if not match:
        raise ValueError(f"expected off or a rate such as 1000/s (per {', '.join(SECONDS)}), not {text!r}")
    count, seconds = int(match[1]), SECONDS[match[2]]
    return Rate(count / seconds, max(count, count * BURST_SECONDS // seconds))


class Budget(NamedTuple):
    queries: int | None
    monthly: bool = False

    @property
    def text(self) -> str:
        return "off" if self.queries is None else f"{self.queries}{MONTHLY * self.monthly}"


def parse_budget(given: Any) -> Budget:
    if given == "off":
        return Budget(None)
    match = re.fullmatch(rf"([0-9]{{1,15}})(?:\.0)?({MONTHLY})?", str(given))
    if not match or int(match[1]) > MAX_COUNT:
        raise ValueError(
            f"expected a number of queries up to {MAX_COUNT:.0e}, one such as 5000/month, or off"
        )
    return Budget(int(match[1]), bool(match[2]))


def _checked_rate(text: str) -> str:
    parse_rate(text)
    return text


Count = Annotated[int, Field(ge=0, le=MAX_COUNT)]
Size = Annotated[int, Field(ge=1, le=MAX_COUNT)]
RateText = Annotated[str, AfterValidator(_checked_rate)]
