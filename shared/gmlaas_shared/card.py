"""What an API publishes about a model and a key."""

from typing import Literal

from pydantic import BaseModel, Field, FiniteFloat, PositiveInt

from gmlaas_shared.outputs import HasKind

Task = Literal["node", "link", "graph"]
Knowledge = Literal["data-free", "statistics", "foreign data", "real data"]
Output = Literal["labels", "probs"]


class Limits(BaseModel, frozen=True):
    """What one request may hold, and what the calling key may spend."""

    max_rows: PositiveInt = Field(description="Queries in one request.")
    max_nodes: PositiveInt
    max_edges: PositiveInt
    max_body_bytes: PositiveInt
    max_magnitude: float = Field(default=1e6, description="Largest absolute feature value.")
    rate: float | None = Field(default=None, description="Queries per second.")
    burst: int | None = Field(default=None, description="Queries that an idle key may send at once.")
    budget: int | None = None


class Card(HasKind, frozen=True):
    """A model as its clients see it: never the architecture, the training data or the defenses."""

    name: str
    task: Task
    features: PositiveInt
    feature_range: tuple[FiniteFloat, FiniteFloat]
    classes: int
    output: Output
    hosted_nodes: int = Field(default=0, description="Node ids run from 0 to this, exclusive. 0: send `x`.")
    limits: Limits


class Usage(BaseModel, frozen=True):
    """A key's account. One query is one row of an answer."""

    id: str
    name: str
    queries: int
    remaining: int | None
    budget: int | None
    rate: float | None
    burst: int | None
    requests: int
    throttled: int
    revoked: bool
