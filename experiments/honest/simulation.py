"""How often `guard` flags honest keys, by the kind of customer.

Each request is scored once. Many keys then draw from those requests, through the metering script's rule.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from gmlaas.trials.drifts import changed, drifts
from gmlaas.trials.evaluation import Split
from gmlaas_server.defense_parts.storage import open_defense
from gmlaas_server.defenses.guard import Guard
from gmlaas_server.defenses.guard.replay import ScoredRequests
from gmlaas_server.inference.predictor import Predictor
from gmlaas_shared.datasets import Dataset, stored_dataset
from gmlaas_shared.datasets.traffic import RealTraffic
from gmlaas_shared.models.folder import load_model
from gmlaas_shared.query import Ints, Query

from .segments import communities_of, segments

NEIGHBOURS = 16  # nodes in a neighbourhood, nearest first


class FlagCount(BaseModel, frozen=True):
    customer: str
    sends: str
    keys: int
    flagged: int  # while other keys attack the model, which is the worst case
    flagged_when_quiet: int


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
    communities = None if data.task == "graph" else communities_of(data)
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
) -> Iterator[tuple[tuple[str, str], ScoredRequests, Ints]]:
    """For each key of one draw: its kind, the scored requests, and those among which it chooses."""
    secret = random.bytes(32)
    for sends, queries in _ways_to_ask(data, rows).items():
        clean = ScoredRequests(guard.detector, queries, secret)
        for _ in range(keys):
            for name, chosen in segments(data, rows, random):
                yield (name, sends), clean, chosen
            if communities is not None:
                groups = communities[rows]
                yield ("one community", sends), clean, np.flatnonzero(groups == random.choice(groups))
        for name, drift in drifts(data, random).items():
            scored = ScoredRequests(
                guard.detector, [changed(query, drift, data.categories) for query in queries], secret
            )
            for _ in range(keys):
                yield (name, sends), scored, np.arange(len(rows))


def _ways_to_ask(data: Dataset, rows: Ints) -> dict[str, list[Query]]:
    traffic = RealTraffic(data, 2)
    if data.task == "graph":
        return {"graphs": [traffic.whole(row) for row in rows]}
    around, own = [traffic.whole(row, NEIGHBOURS) for row in rows], 1 if data.pairs is None else 2
    ways = {
        "rows": [Query(each.arrays()["x"][:own]) for each in around],
        "neighbourhoods": [replace(each, pairs=None) for each in around],
    }
    if data.task == "node":
        ways["targets"] = [replace(each, targets=np.array([0])) for each in around]
    return ways
