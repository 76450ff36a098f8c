"""Label flipping."""

from typing import Any

import numpy as np
from pydantic import Field, NonNegativeInt

from gmlaas_server.defenses.base import Context, Defense
from gmlaas_shared.query import Floats, Query

TRUE_SHARE = 0.1  # of a key's queries, when an audit tries it


class Flip(Defense, frozen=True):
    """Past `after` queries on a key, answer with another class (TRIDENT, appendix D.4).

    Differences from the paper, which says only that other labels are returned: a row is flipped with
    probability `prob`; the other class is uniform; both draws are keyed by the item, so repeats agree;
    and the two classes swap scores, so that probabilities match the label.
    """

    summary = "gives wrong labels to any key that has asked enough"
    needs = "answers"
    judges_keys = False

    after: NonNegativeInt = Field(default=0, description="Queries of each key that get true answers.")
    # With two classes, always flipping would be undone by inverting the surrogate; a half tells nothing.
    prob: float = Field(default=0.5, ge=0, le=1, description="The share of later rows that are flipped.")

    @classmethod
    def as_candidate(cls, queries_per_key: int) -> dict[str, Any]:
        return {"after": int(TRUE_SHARE * queries_per_key)}

    def filter(self, query: Query, logits: Floats, context: Context) -> Floats:
        count, classes = logits.shape
        if context.start + count <= self.after:
            return logits
        draws = context.draws(query)
        rows = np.flatnonzero((context.start + np.arange(count) >= self.after) & (draws[:, 0] < self.prob))
        top = logits[rows].argmax(1)
        other = (top + 1 + (draws[rows, 1] * (classes - 1)).astype(int)) % classes
        logits[rows, top], logits[rows, other] = logits[rows, other], logits[rows, top]
        return logits
