"""Coarser probabilities. Neither defense changes a label, so neither matters where only labels are served."""

from typing import ClassVar

import numpy as np
from pydantic import Field, PositiveInt

from gmlaas_server.defenses.base import Context, Defense
from gmlaas_shared.query import Floats, Ints, Query

IMPOSSIBLE = -1000  # a logit this far below the top one has a probability of exactly 0


class Rounding(Defense, frozen=True):
    """Serve probabilities with `decimals` places that still sum to 1, with the label's strictly highest."""

    summary = "rounds the probabilities, and never changes a label"
    needs = "answers"
    judges_keys = False
    randomised = False

    decimals: int = Field(default=1, ge=0, le=5, description="Decimal places to serve.")

    def publish(self, probs: Floats) -> Floats:
        whole = 10**self.decimals
        remainders, units = np.modf(probs / probs.sum(1, np.float64, keepdims=True) * whole)
        units += _places(remainders) < whole - units.sum(1, keepdims=True)  # the largest remainders round up
        top, second = np.argsort(-probs, kind="stable").T[:2]
        rows = np.arange(len(probs))
        tied = units[rows, top] == units[rows, second]
        units[rows, top] += tied
        units[rows, second] -= tied
        return np.asarray(units / whole, np.float32)


class TopK(Defense, frozen=True):
    """Serve the `k` likeliest classes, rescaled to sum to 1, and 0 for the others."""

    summary = "gives the probabilities of the likeliest classes only, and never changes a label"
    needs = "answers"
    judges_keys = False
    randomised = False
    lies: ClassVar = False  # it only withholds

    k: PositiveInt = Field(default=1, description="Classes that keep a probability.")

    def filter(self, query: Query, logits: Floats, context: Context) -> Floats:
        return np.where(_places(logits) < self.k, logits - logits.max(1, keepdims=True), IMPOSSIBLE)


def _places(values: Floats) -> Ints:
    """Each entry's place in its row, from 0 for the highest. The first of equals leads, as in argmax."""
    return np.argsort(np.argsort(-values, kind="stable"))
