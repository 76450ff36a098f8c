"""Kinds of output. To add one, write its file and a case in `output_kind`."""

from typing import Protocol

from gmlaas_shared.outputs.base import OutputKind
from gmlaas_shared.outputs.classes import Classes

__all__ = ["OutputKind", "output_kind"]


class Described(Protocol):
    """A card, a network's spec or a dataset."""

    @property
    def classes(self) -> int: ...


def output_kind(described: Described) -> OutputKind:
    """Every model is a classifier so far. A link model has two classes."""
    return Classes()
