"""What an API publishes about a model and a key."""

from typing import Any, Literal, Self

from pydantic import BaseModel, Field, FiniteFloat, NonNegativeInt, PositiveInt, model_validator

from gmlaas_shared.outputs import HasKind

Task = Literal["node", "link", "graph"]
Knowledge = Literal["data-free", "statistics", "foreign data", "real data"]
Output = Literal["labels", "probs"]


def _optional(default: Any, description: str) -> Any:
    """Not written while it has its default, so that a model without it keeps its checksum and identity."""
    return Field(default=default, description=description, exclude_if=lambda value: value == default)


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
    targets: bool = _optional(False, "Whether a node model takes `targets`.")


class InputSchema(BaseModel, frozen=True):
    """What a model takes beside ordinary numbers on its nodes."""

    categories: tuple[NonNegativeInt, ...] = _optional(
        (), "For each column of `x`, how many codes it has, counting from 0; or 0 for an ordinary number."
    )
    edge_features: NonNegativeInt = _optional(0, "Columns of `edge_attr`.")
    edge_categories: tuple[NonNegativeInt, ...] = _optional((), "As `categories`, for `edge_attr`.")
    edge_range: tuple[FiniteFloat, FiniteFloat] | None = _optional(None, "Of `edge_attr`.")
    edge_weights: bool = _optional(False, "Whether it takes `edge_weight`.")
    edge_types: NonNegativeInt = _optional(0, "`edge_type` runs from 0 to this, exclusive.")

    @property
    def edge_inputs(self) -> list[str]:
        """The fields that every edge must have."""
        taken = {
            "edge_attr": self.edge_features,
            "edge_weight": self.edge_weights,
            "edge_type": self.edge_types,
        }
        return [name for name in taken if taken[name]]

    def schema_fields(self) -> dict[str, Any]:
        """To pass on from a dataset to a spec, a card and a surrogate's spec."""
        return {name: getattr(self, name) for name in InputSchema.model_fields}


class Card(HasKind, InputSchema, frozen=True):
    """A model as its clients see it: never the architecture, the training data or the defenses."""

    name: str
    task: Task
    features: PositiveInt
    feature_range: tuple[FiniteFloat, FiniteFloat]
    classes: int = Field(description="Outputs in a row: classes, labels or values, by `kind`.")
    output: Output
    hosted_nodes: int = Field(default=0, description="Node ids run from 0 to this, exclusive. 0: send `x`.")
    limits: Limits

    @model_validator(mode="after")
    def _has_categories_for_each_column(self) -> Self:
        if len(self.categories) not in (0, self.features):
            raise ValueError("categories: must have one entry for each feature")
        if len(self.edge_categories) not in (0, self.edge_features):
            raise ValueError("edge_categories: must have one entry for each edge feature")
        return self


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
