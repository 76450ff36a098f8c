"""How strict the detector may be, judging by the requests of honest clients."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from gmlaas_server.defenses.guard.calibration import MOST
from gmlaas_server.defenses.guard.detector import Detector
from gmlaas_server.defenses.guard.replay import ScoredRequests
from gmlaas_server.evidence import STRICT_ITEMS, Watch
from gmlaas_shared.query import Query

TOLERANCES = (1.25, 1.5, 2, 2.5, 3, 4, 5, 6, 8, 10, 12, 16, 20, 25, 32, MOST)
SECRET = b"tuning"  # any will do, and a fixed one gives the same advice each time


def least_tolerance(
    detector_at: Callable[[float], Detector], watch: Watch, customers: Iterable[Sequence[Query]], start: float
) -> float:
    """The first, from `start` on, that spares every customer."""
    tolerance, detector = start, detector_at(start)
    for requests in customers:
        while tolerance < MOST and not _is_spared(ScoredRequests(detector, requests, SECRET), watch):
            tolerance = next(step for step in TOLERANCES if step > tolerance)
            detector = detector_at(tolerance)
    return float(tolerance)


def _is_spared(requests: ScoredRequests, watch: Watch) -> bool:
    """Whether a key that sends these stays clear of a flag, and would however many more like them it sent."""
    if not len(requests):
        return True
    running = np.array(watch.thresholds) > 0
    highest = np.array(requests.highest_wealth(np.arange(len(requests))))[running]
    # A bet whose factors have a mean of at most 1 keeps its guarantee. A few items say little of that mean,
    # so they are counted as if among more.
    paid, unpaid = requests.e_values()
    means = [bet.sum() / max(len(bet), STRICT_ITEMS) for bet in (*paid[running], unpaid[0])]
    return bool((highest < np.log(np.array(watch.thresholds)[running])).all() and max(means) <= 1)
