"""What the bets of evidence.lua would make of some requests, worked out with no store."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from gmlaas_server.defenses.guard.detector import Detector
from gmlaas_server.evidence import (
    EDIT_E,
    ENOUGH_REAL,
    ITEM,
    MEMORY,
    PATIENCE,
    REAL,
    STRICT_ITEMS,
    UNPAID,
    log_e_of,
)
from gmlaas_shared.query import Ints, Query

BATCH = 50  # requests that are scored at once


class ScoredRequests:
    """What the detector makes of some requests. Those by id are left out, as they add no evidence."""

    def __init__(self, detector: Detector, queries: Sequence[Query], secret: bytes) -> None:
        batches = (queries[start : start + BATCH] for start in range(0, len(queries), BATCH))
        judged = [each for batch in batches for each in detector.judge(batch, secret) if each]
        items = np.concatenate([np.empty(0, ITEM), *(each.items for each in judged)])
        self._features = [each.features for each in judged]
        self._sizes = np.array([len(each.items) for each in judged])
        self._log_e, self._real = log_e_of(items), items["letter"] == ord(REAL)
        self._unpaid = items["letter"] >= UNPAID
        prints = items["prints"].astype(np.uint64) @ np.array([1, 2**16, 2**32], np.uint64)
        self._prints = np.unique(prints, return_inverse=True)[1].reshape(prints.shape)

    def __len__(self) -> int:
        return len(self._sizes)

    def e_values(self) -> list[NDArray[np.float64]]:
        """Of the paid items, and of the unpaid, that count against a key that sends every request once.

        Each is [2, items]: in the ordinary bet and in the strict one.
        """
        new = _new(self._prints, self._sizes.cumsum())
        return [np.exp(self._log_e[:, new & own]) for own in (~self._unpaid, self._unpaid)]

    def highest_wealth(self, sent: Ints) -> tuple[float, float]:
        """The log of the most that either ordinary bet, and the strict one, reach if a key sends these."""
        sizes, starts = self._sizes[sent], (self._sizes.cumsum() - self._sizes)[sent]
        items = np.arange(sizes.sum()) + (starts - (sizes.cumsum() - sizes)).repeat(sizes)
        new, log_e = _new(self._prints[items], sizes.cumsum()), self._log_e[:, items]
        edits = self._edits(sent, new, new & self._real[items])
        log_e, counted, unpaid = np.where(edits, np.log(EDIT_E), log_e), new | edits, self._unpaid[items]
        ordinary, strict = log_e[:, counted & ~unpaid]
        wealths = np.concatenate([log_wealth(ordinary), log_wealth(log_e[0, counted & unpaid])])
        return wealths.max(initial=-np.inf), strict[:STRICT_ITEMS].cumsum().max(initial=0)

    def _edits(self, sent: Ints, new: NDArray[np.bool_], real: NDArray[np.bool_]) -> NDArray[np.bool_]:
        edits, start = np.zeros(len(new), bool), 0
        watched = np.count_nonzero(real.cumsum() - real < ENOUGH_REAL)
        known: set[int] = set()
        for request in sent:
            for at, features in zip(range(start, watched), self._features[request], strict=False):
                edits[at] = not (new[at] or known.issuperset(features["print"][features["clear"] > 0]))
                known.update(features["print"])
            if (start := start + self._sizes[request]) >= watched:
                break
        return edits


def _new(prints: Ints, ends: Ints) -> NDArray[np.bool_]:
    """Which items share no fingerprint with an earlier one. `ends` are those of the requests."""
    places = np.arange(len(prints))
    firsts = np.full(prints.max(initial=0) + 1, len(prints))
    np.minimum.at(firsts, prints.ravel(), places.repeat(prints.shape[1]))
    unseen = firsts[prints] == places[:, None]
    new: NDArray[np.bool_] = unseen.all(1)
    full = np.flatnonzero(unseen.sum(1).cumsum()[ends - 1] >= MEMORY)
    if len(full) and full[0] + 2 < len(ends):  # the next request is the last to be compared with these
        start, end = ends[full[0]], ends[full[0] + 1]
        new[end:] = _new(prints[start:], ends[full[0] + 1 :] - start)[end - start :]
    return new


def log_wealth(log_e: NDArray[np.float64]) -> NDArray[np.float64]:
    """After each bet, in closed form."""
    n, sums = np.arange(1.0, len(log_e) + 1), log_e.cumsum()
    stakes = PATIENCE / ((n + PATIENCE - 1) * (n + PATIENCE))
    entries: NDArray[np.float64] = np.log(stakes) - (sums - log_e)
    return np.asarray(sums + np.logaddexp.accumulate(entries))
