"""A key as its holder sees it, and as the operator does. Times are in Unix seconds, by the store's clock."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

from gmlaas_shared.card import Usage
from gmlaas_shared.protocol.suspicion import Suspicion

Time = Annotated[int, Field(ge=0, le=2**37)]
# A key has the first of these that holds.
Status = Literal["revoked", "expired", "flagged", "spent", "active"]
Order = Literal[
    "name",
    "status",
    "created",
    "last_used",
    "expires",
    "queries",
    "recent",
    "refused",
    "altered",
    "suspicion",
]


class KeyUsage(Usage, frozen=True):
    """What `/v1/usage` tells the key's holder."""

    renews: Time | None = Field(default=None, description="When a monthly budget starts again.")
    expires: Time | None = None
    models: list[str] | None = Field(default=None, description="The only ones that it may use; null for all.")
    months: dict[str, int] = Field(default={}, description="Queries by calendar month, in UTC.")


class KeyLimits(BaseModel, frozen=True):
    """Limits as they are given, such as `5000/month`, `1000/day` or `off`."""

    budget: str
    rate: str
    burst: int | None
    own: list[str] = Field(description="Which of them do not follow the server's.")


class Hour(BaseModel, frozen=True):
    start: Time
    queries: int
    refused: dict[str, int] = Field(description="Requests, by reason.")


class KeyReport(KeyUsage, frozen=True):
    """What only the operator may see."""

    status: Status
    limits: KeyLimits
    trusted: bool
    created: Time | None
    last_used: Time | None = Field(description="When a request was last accepted.")
    hours: list[Hour] = Field(description="Of the last 24, those with any request, the oldest first.")
    altered: int = Field(description="Of its queries, those whose answer a defense altered.")
    suspicions: list[Suspicion] = Field(description="By model and defense, the highest first.")

    @property
    def flagged(self) -> bool:
        return not self.trusted and any(suspicion.flagged for suspicion in self.suspicions)

    @property
    def recent(self) -> int:
        return sum(hour.queries for hour in self.hours)

    @property
    def refused(self) -> int:
        return sum(sum(hour.refused.values()) for hour in self.hours)


class KeyWithSecret(KeyReport, frozen=True):
    key: str = Field(pattern="^[!-~]{1,1000}$", repr=False)


class KeyPage(BaseModel, frozen=True):
    keys: list[KeyReport]
    total: int = Field(description="Keys that match, on all pages.")
    counts: dict[Status, int] = Field(description="Of all keys, whether they match or not.")
    now: Time
