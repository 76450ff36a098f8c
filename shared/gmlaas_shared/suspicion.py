"""What the operator is told about a key's evidence."""

from typing import Literal

from pydantic import BaseModel, Field

Action = Literal["decoy", "throttle", "block", "log"]


class Reason(BaseModel, frozen=True):
    signal: str
    items: int


class Suspicion(BaseModel, frozen=True):
    """A key's standing with one model, for the operator alone. It stops changing once the key is flagged."""

    key_id: str
    model: str
    action: Action
    level: float = Field(ge=0, le=1)  # it is flagged at 1
    flagged: bool
    flagged_at: float | None = Field(ge=0, le=2**37)  # Unix time
    items: int  # distinct items judged
    recent_items: int  # those since the evidence last began to grow
    reasons: list[Reason]  # the unusual ones among those, most frequent first
    why: str  # the same in a sentence, empty if there are no reasons
