"""Each row's closest choice: between its two best classes, or between 0 and 1 for its least certain label."""

import struct
from typing import NamedTuple, Self

import numpy as np

from gmlaas_shared.query import Floats

LEAST_LEAD = 1e-4  # of a served answer, so that its probability shows it too
NOTE = struct.Struct("<IIf?")


class Tie(NamedTuple):
    """What is kept with an item. For a multi-label model, `low` and `high` are the same label, at 0 and 1."""

    low: int  # the class with the lower number
    high: int
    lead: float  # of `high` over `low` in the victim's logits, as a share of the band
    served_high: bool  # the coin

    def note(self) -> bytes:
        return NOTE.pack(*self)

    @classmethod
    def of(cls, note: bytes) -> Self:
        return cls(*NOTE.unpack(note))

    def side_of(self, scores: Floats) -> int:
        """1 if these scores choose `high`, -1 if `low`, and 0 if neither."""
        if self.low == self.high:
            return int(np.sign(scores[self.high]))
        best = scores == scores.max()
        return int(best[self.high]) - int(best[self.low])


def gaps(logits: Floats, multi_label: bool) -> Floats:
    """How far each row is from another answer."""
    if multi_label:
        return np.asarray(np.abs(logits).min(1))
    ordered = np.sort(logits)
    return ordered[:, -1] - ordered[:, -2]


def closest(logits: Floats, multi_label: bool) -> tuple[int, int, float]:
    """One row's `low`, `high` and lead. The classes come by number, so noise cannot swap them."""
    if multi_label:
        label = int(np.abs(logits).argmin())
        return label, label, float(logits[label])
    low, high = sorted(logits.argsort()[-2:].tolist())
    return low, high, float(logits[high] - logits[low])


def serve(logits: Floats, tie: Tie) -> None:
    """Make one row's logits say what the coin says. Two classes swap scores, and a label's changes sign."""
    if tie.low == tie.high:
        size = max(abs(logits[tie.high]), LEAST_LEAD)
        logits[tie.high] = size if tie.served_high else -size
        return
    winner, loser = (tie.high, tie.low) if tie.served_high else (tie.low, tie.high)
    second, first = sorted([logits[winner], logits[loser]])
    logits[winner], logits[loser] = max(first, second + LEAST_LEAD * max(1, abs(second) / 100)), second
