"""What the operator is told about a key's evidence."""

from typing import Literal, NamedTuple

from pydantic import BaseModel, Field

Action = Literal["decoy", "throttle", "block", "log"]


class Assessment(NamedTuple):
    """What a defense makes of the records that it keeps of a key."""

    level: float  # from 0; at 1 the key is caught, and shown as flagged
    why: str  # a sentence for the operator


class Reason(BaseModel, frozen=True):
    signal: str
    items: int


class Suspicion(BaseModel, frozen=True):
    """A key's standing with one defense of one model, for the operator alone."""

    key_id: str
    model: str
    action: Action | Literal["alter"]  # the latter for an `Assessment`
    level: float = Field(ge=0, le=1)  # it is flagged at 1
    flagged: bool
    flagged_at: float | None = Field(ge=0, le=2**37)  # Unix time, if it is known
    items: int  # distinct items judged
    recent_items: int  # those since the evidence last began to grow
    reasons: list[Reason]  # the unusual ones among those, most frequent first
    why: str  # the same in a sentence, empty if there are no reasons
