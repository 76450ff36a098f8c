"""How often `guard` flags honest keys, by the kind of customer.

Each request is scored once. Many keys then draw from those requests, through the metering script's rule.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from gmlaas.trials.evaluation import Split
from gmlaas_server.defense_parts.storage import open_defense
from gmlaas_server.defenses.guard import Guard
from gmlaas_server.evidence import EDIT_E, ENOUGH_REAL, LOWEST, MEMORY, PATIENCE, REAL, STEPS, STRICT_ITEMS
from gmlaas_server.inference.predictor import Predictor
from gmlaas_shared.datasets import Dataset, stored_dataset
from gmlaas_shared.datasets.traffic import RealTraffic
from gmlaas_shared.models.folder import load_model
from gmlaas_shared.query import Ints, Query

from . import customers

NEIGHBOURS = 16  # nodes in a neighbourhood, nearest first
BATCH = 50  # requests that are scored at once


class FlagCount(BaseModel, frozen=True):
    customer: str
    sends: str
    keys: int
    flagged: int  # while other keys attack the model, which is the worst case
    flagged_when_quiet: int


class Requests:
    """What the detector makes of some requests. They are not kept: together they are large."""

    def __init__(self, guard: Guard, queries: Sequence[Query], secret: bytes) -> None:
        batches = (queries[start : start + BATCH] for start in range(0, len(queries), BATCH))
        judged = [each for batch in batches for each in guard.detector.judge(batch, secret) if each]
        assert len(judged) == len(queries)
        items = np.concatenate([each.items for each in judged])
        self._features = [each.features for each in judged]
        self._sizes = np.array([len(each.items) for each in judged])
        self._log_e, self._real = items["levels"].T / STEPS + LOWEST, items["letter"] == ord(REAL)
        prints = items["prints"].astype(np.uint64) @ np.array([1, 2**16, 2**32], np.uint64)
        self._prints = np.unique(prints, return_inverse=True)[1].reshape(prints.shape)

    def highest_wealth(self, sent: Ints) -> tuple[float, float]:
        """The log of the most that each bet of evidence.lua reaches against a key that sends these."""
        sizes, starts = self._sizes[sent], (self._sizes.cumsum() - self._sizes)[sent]
        items = np.arange(sizes.sum()) + (starts - (sizes.cumsum() - sizes)).repeat(sizes)
        new, log_e = _new(self._prints[items], sizes.cumsum()), self._log_e[:, items]
        edits = self._edits(sent, new, new & self._real[items])
        ordinary, strict = np.where(edits, np.log(EDIT_E), log_e)[:, new | edits]
        return log_wealth(ordinary).max(initial=-np.inf), strict[:STRICT_ITEMS].cumsum().max(initial=0)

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
    return np.asarray(sums + np.logaddexp.accumulate(np.log(stakes) - (sums - log_e)))


def count_flags(
    victim: Path,
    settings: Mapping[str, Any] | None = None,
    *,
    split: Split = "test",
    draws: int = 10,
    keys: int = 50,
    requests: int = 1000,
) -> list[FlagCount]:
    """Each kind of customer is drawn `draws` times, and `keys` keys of each draw send `requests` requests."""
    data = stored_dataset(victim)
    guard = open_defense(victim, "guard", settings or {}, Predictor(load_model(victim), data))
    assert isinstance(guard, Guard)
    random, highest = np.random.default_rng(0), defaultdict(list)
    communities = None if data.task == "graph" else customers.communities_of(data)
    for _ in range(draws):
        # Where there are fewer items than requests, each is sent again with fresh noise.
        rows = np.resize(random.permutation(getattr(data, split).numpy())[:requests], requests)
        for kind, scored, chosen in _customers(data, guard, rows, communities, keys, random):
            highest[kind].append(scored.highest_wealth(np.resize(random.permutation(chosen), requests)))
    counts, thresholds = [], [threshold or np.inf for threshold in guard.watch().thresholds]
    for (customer, sends), wealths in highest.items():
        passed = np.array(wealths) >= np.log(thresholds)
        counts.append(
            FlagCount(
                customer=customer,
                sends=sends,
                keys=len(passed),
                flagged=passed.any(1).sum(),
                flagged_when_quiet=passed[:, 0].sum(),
            )
        )
    return counts


def _customers(
    data: Dataset, guard: Guard, rows: Ints, communities: Ints | None, keys: int, random: np.random.Generator
) -> Iterator[tuple[tuple[str, str], Requests, Ints]]:
    """For each key of one draw: its kind, the scored requests, and those among which it chooses."""
    secret = random.bytes(32)
    for sends, queries in _ways_to_ask(data, rows).items():
        clean = Requests(guard, queries, secret)
        for _ in range(keys):
            for name, chosen in customers.segments(data, rows, random):
                yield (name, sends), clean, chosen
            if communities is not None:
                groups = communities[rows]
                yield ("one community", sends), clean, np.flatnonzero(groups == random.choice(groups))
        for name, drift in customers.drifts(data, random).items():
            scored = Requests(guard, [customers.changed(query, drift) for query in queries], secret)
            for _ in range(keys):
                yield (name, sends), scored, np.arange(len(rows))


def _ways_to_ask(data: Dataset, rows: Ints) -> dict[str, list[Query]]:
    traffic = RealTraffic(data, 2)
    if data.task == "graph":
        return {"graphs": [traffic.whole(row) for row in rows]}
    around, own = [traffic.whole(row, NEIGHBOURS) for row in rows], 1 if data.pairs is None else 2
    return {
        "rows": [Query(each.arrays()["x"][:own]) for each in around],
        "neighbourhoods": [Query(each.x, each.edge_index) for each in around],
    }
