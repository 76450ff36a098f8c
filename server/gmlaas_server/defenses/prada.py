"""PRADA: spotting a key by the distances between its queries."""

import hmac
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from pydantic import Field
from scipy.sparse import coo_array
from scipy.spatial.distance import cdist
from scipy.stats import shapiro

from gmlaas_server.defenses.base import Context, Defense, State
from gmlaas_server.defenses.flip import Flip
from gmlaas_server.evidence import Shelf
from gmlaas_server.inference.predictor import Predictor
from gmlaas_shared.protocol.suspicion import Assessment
from gmlaas_shared.query import Floats, Ints, Query

WIDTH = 65  # a record is a class and 64 numbers
KEPT = 1000
FIRST, EVERY = 100, 25  # distances before the first test, and between tests


class Prada(Defense, frozen=True):
    """PRADA-style detection (Juuti et al. 2019). Each query's distance to the nearest kept one of its class
    is noted; a key is caught when the Shapiro-Wilk W of its distances falls to `delta`.

    Differences from the paper, which is about images: an item is a node's features, or their sum over a pair
    or a graph, in a secret projection; repeats count once; only a key's first 1,000 items are judged, at
    every 25th; and a caught key gets uniformly drawn labels until it is cleared. A target is one item, the
    mean of its receptive field, so that unpaid nodes neither fill the record nor go unseen.
    """

    summary = "gives random labels to a key once the distances between its queries look unnatural"

    delta: float = Field(default=0.9, gt=0, lt=1, description="The W at which a key is caught.")

    _victim: Predictor
    _hosted_x: Floats

    def attach(self, victim: Predictor, state: State) -> None:
        self._victim, self._hosted_x = victim, victim.data.x.cpu().numpy()

    def shelf(self) -> Shelf:
        return Shelf.of(KEPT, 4 * WIDTH, recalled=True)

    def records(self, query: Query, context: Context) -> list[bytes]:
        x = self._hosted_x if query.x is None else query.x
        if query.pairs is not None:
            pairs = query.pairs[:, :KEPT]
            items = x[pairs].sum(0)
        elif query.batch is not None:
            items = np.add.reduceat(x, np.flatnonzero(np.diff(query.batch, prepend=-1)))[:KEPT]
        elif query.targets is not None:
            items = _field_means(query, query.targets[:KEPT], self._victim.network.spec.layers)
        elif query.nodes is not None:
            nodes = query.nodes[:KEPT]
            items = x[nodes]
        else:
            items = x[:KEPT]
        labels = self._victim.logits(query)[:KEPT].argmax(1)
        # In doubles, so that an item rounds to the same record in any request.
        projected = items.astype(np.float64) @ _projection(context.secret, x.shape[1])
        # Redis format 1 has classes from 0 up, in another projection. These are never compared with those.
        sketches = np.column_stack([-1 - labels, projected]).astype("<f4")
        return [sketch.tobytes() for sketch in sketches]

    def assess(self, records: Sequence[bytes]) -> Assessment:
        tested = len(records) // EVERY * EVERY
        if tested <= FIRST:
            return Assessment(0, f"too few distinct items to test ({len(records)})")
        w = float(lowest_w(b"".join(records[:tested])))
        why = f"the distances between its first {tested} items have W = {w:.3f}; the limit is {self.delta:g}"
        return Assessment((1 - w) / (1 - self.delta), why)

    def filter(self, query: Query, logits: Floats, context: Context) -> Floats:
        if self.assess(context.records).level < 1:
            return logits
        return Flip(prob=1 - 1 / logits.shape[1]).filter(query, logits, context)


def _field_means(query: Query, targets: Ints, hops: int) -> Floats:
    """The targets' features, after each node has been averaged with its neighbours `hops` times."""
    nodes, loops = query.node_count, np.arange(query.node_count)
    source, target = np.hstack([query.edges, [loops, loops]])
    step = coo_array((1 / np.bincount(target)[target], (target, source)), (nodes, nodes)).tocsr()
    weights = step[targets]
    for _ in range(hops - 1):
        weights = weights @ step
    return np.asarray(weights @ query.x)


@lru_cache(maxsize=64)
def _projection(secret: bytes, features: int) -> Floats:
    """Secret, so that a client cannot move its queries in directions that the records do not show."""
    seed = int.from_bytes(hmac.digest(secret, b"prada", "sha256"))
    return np.random.default_rng(seed).standard_normal((features, WIDTH - 1), "f4")


@lru_cache(maxsize=64)
def lowest_w(records: bytes) -> float:
    """Over all the tests so far. The records are replayed, since nothing else is shared between replicas."""
    table = np.frombuffer(records, "<f4").reshape(-1, WIDTH)
    distances, lowest = np.full(len(table), np.nan), 1.0
    for label in np.unique(table[:, 0]):
        members = np.flatnonzero(table[:, 0] == label)
        between = cdist(table[members, 1:], table[members, 1:])
        nearest, kept, threshold = between[0], [0.0], 0.0
        for i in range(1, len(members)):
            distances[members[i]] = distance = nearest[i]
            if distance > threshold:
                nearest = np.minimum(nearest, between[i])
                kept.append(distance)
                threshold = max(threshold, float(np.mean(kept) - np.std(kept)))
    for end in range(EVERY, len(table) + 1, EVERY):
        if len(seen := distances[:end][~np.isnan(distances[:end])]) > FIRST:
            seen = seen[np.abs(seen - seen.mean()) <= 3 * seen.std()]
            lowest = min(lowest, shapiro(seen).statistic if np.ptp(seen) else 0)
    return lowest
