"""Kinds of output. To add one, write its file and a line in `KINDS`."""

import pkgutil
from typing import Any, Protocol

from pydantic import BaseModel, Field, model_validator

from gmlaas_shared.errors import Unsupported
from gmlaas_shared.outputs.base import OutputKind

__all__ = ["DEFAULT_KIND", "KINDS", "HasKind", "OutputKind", "output_kind"]

KINDS = {
    "classes": "gmlaas_shared.outputs.classes:Classes",
    "labels": "gmlaas_shared.outputs.labels:Labels",
    "values": "gmlaas_shared.outputs.values:Values",
}
DEFAULT_KIND = "classes"  # a link model has two


class Described(Protocol):
    """A card, a network's spec or a dataset."""

    @property
    def kind(self) -> str: ...


def output_kind(described: Described) -> OutputKind:
    if described.kind not in KINDS:
        raise Unsupported(f"unknown output kind {described.kind!r}; this version has {', '.join(KINDS)}")
    found: type[OutputKind] = pkgutil.resolve_name(KINDS[described.kind])
    return found()


class HasKind(BaseModel, frozen=True):
    """The base of a card and of a spec. Their `classes` is the number of outputs in a row."""

    kind: str = Field(
        default=DEFAULT_KIND,
        max_length=64,
        description="What the model's outputs mean: classes, labels (several to a row) or values.",
        # A classifier's checksum and identity are those of a manifest that names no kind.
        exclude_if=lambda kind: kind == DEFAULT_KIND,
    )

    @model_validator(mode="after")
    def _has_enough_outputs(self: Any) -> Any:
        if self.classes < (fewest := output_kind(self).fewest_outputs):
            raise ValueError(f"classes: must be at least {fewest}")
        return self
