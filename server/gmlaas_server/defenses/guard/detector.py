"""From requests to evidence."""

from collections.abc import Sequence
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np

from gmlaas_server.defenses.base import State
from gmlaas_server.defenses.guard.calibration import Calibration
from gmlaas_server.defenses.guard.encoding import Encoding
from gmlaas_server.defenses.guard.fitting import scorer_for
from gmlaas_server.defenses.guard.forgeries import forgeries_for
from gmlaas_server.defenses.guard.groups import paid_part, sample, unpaid_parts
from gmlaas_server.defenses.guard.parts import Array
from gmlaas_server.defenses.guard.prints import Prints, exact_hashes, min_hashes, secret_words
from gmlaas_server.defenses.guard.remnants import Remnants
from gmlaas_server.defenses.guard.rows import RowScorer
from gmlaas_server.evidence import (
    EDIT_E,
    ENOUGH_REAL,
    FEATURE,
    MAX_ITEMS,
    REAL_LOG_E,
    UNPAID,
    Evidence,
    item_records,
    log_e_of,
    with_features,
)
from gmlaas_server.http.examples import example_features
from gmlaas_server.inference.predictor import Predictor
from gmlaas_shared.query import Ints, Query

STAKE = 0.6  # the share that the strict bet puts on an item, so that real ones among probes cost it little
DISTINCT = 0.8  # a sample of a request stands for it if this share of the sample is distinct
MAX_EDITED = 64  # items of a request that are checked for edits
MAX_COVER = 16  # items that count, of a group of unpaid nodes that looks real as a whole


class Scores(NamedTuple):
    """Of all the nodes or graphs of some queries, in order."""

    prints: Prints  # [items, PRINTS]
    log_e: Array
    signals: Ints
    strict_log_e: Array


class Judged(NamedTuple):
    """One request."""

    items: Array  # of ITEM: the distinct ones, in a secret order
    features: list[Array]  # of FEATURE, for the first items, where edits may count
    outliers: Array | None  # rows of the answer


class Detector:
    def __init__(
        self, victim: Predictor, state: State, slack: float, tolerance: float, outliers: float = 0
    ) -> None:
        """`outliers` is the share of real items that `evidence` marks as such."""
        data, spec = victim.data, victim.network.spec
        self._encoding, self._hops = Encoding.of(spec, data.x.shape[1]), spec.layers
        self._remnants = Remnants.load(state, "remnants") if "remnants.most" in state else None
        self._scorer = scorer_for(data.task, self._encoding).load(state, "scorer")
        self._calibration, self._depth = Calibration.load(state, "calibration"), int(state["depth"])
        self.signals = tuple(forgeries_for(data.task, self._encoding))
        self._example = np.array(example_features(data.feature_range, data.x.shape[1]), np.float32)
        self._divisor = tolerance * self._calibration.divisor(slack)
        self._strict_divisor = tolerance * float(self._calibration.worst)
        real = np.log(self._calibration.real / self._divisor)
        self._outlying = np.quantile(real, 1 - outliers) - 1e-6 if outliers else None
        # A key is spared the rule on edits once it has sent items that look real, so most real ones must.
        self._counts_edits = tolerance < EDIT_E and bool(np.median(real) < REAL_LOG_E)

    def evidence(self, queries: Sequence[Query], secret: bytes) -> list[Evidence]:
        return [
            Evidence(with_features(each.items, each.features), each.outliers) if each else Evidence()
            for each in self.judge(queries, secret)
        ]

    def judge(self, queries: Sequence[Query], secret: bytes) -> list[Judged | None]:
        """None for ids, which name real items, and for the example that the server itself shows."""
        sent = {
            i: self._encoding.encoded(query, self._encoding.edge_table(query))
            for i, query in enumerate(queries)
            if query.x is not None and not (len(query.x) == 2 and np.array_equal(query.x, self._example))
        }
        paid = self._judge_samples([paid_part(query) for query in sent.values()], secret)
        parts = [unpaid_parts(query, self._hops) for query in sent.values()]
        # With fingerprints of their own, or a node that was once sent for free would never count as a target.
        unpaid = iter(self._judge_samples([part for own in parts for part, _ in own], secret + b"unpaid"))
        found: list[Judged | None] = [None] * len(queries)
        for (i, query), judged, own in zip(sent.items(), paid, parts, strict=True):
            if query.targets is not None and judged.outliers is not None:
                rows = np.unique(query.targets, return_inverse=True)[1]
                judged = judged._replace(outliers=judged.outliers[rows])
            if own:
                judged = _with_unpaid(judged, list(islice(unpaid, len(own))), [within for _, within in own])
            found[i] = judged
        return found

    def _judge_samples(self, queries: Sequence[Query], secret: bytes) -> list[Judged]:
        if not (parts := [sample(query, secret) for query in queries]):
            return []
        found = []
        for query, part, judged in zip(queries, parts, self._judge(parts, secret), strict=True):
            if part is query:
                found.append(judged)
            elif len(judged.items) < DISTINCT * part.rows:  # copies may be hiding something
                found.append(self._judge([query], secret)[0])
            else:  # outliers would show which rows are sampled
                found.append(judged._replace(outliers=None))
        return found

    def _judge(self, queries: Sequence[Query], secret: bytes) -> list[Judged]:
        counts = [_count(query) for query in queries]
        starts = np.cumsum(counts) - counts
        scores = self._score(queries, starts, secret)
        # By query, then in the fingerprints' secret order, which breaks up runs of similar neighbours.
        owners = np.arange(len(queries) + 1, dtype=np.uint64) << 48
        codes, kept = np.unique(owners[:-1].repeat(counts) | scores.prints.sum(1) >> 16, return_index=True)
        distinct = Scores._make(each[kept] for each in scores)
        records = item_records(*distinct)
        prints, real = distinct.prints.tolist(), (distinct.log_e < REAL_LOG_E).tolist()
        found, bounds = [], pairwise(codes.searchsorted(owners).tolist())
        for query, start, (first, last) in zip(queries, starts, bounds, strict=True):
            features = []
            if self._counts_edits and not _enough_real(prints[first:last], real[first:last]):
                features = self._features(query, kept[first:last][:MAX_EDITED] - start, secret)
            outliers = self._outliers(query, scores.log_e[start : start + _count(query)])
            found.append(Judged(records[first:last][:MAX_ITEMS], features, outliers))
        return found

    def _score(self, queries: Sequence[Query], starts: Ints, secret: bytes) -> Scores:
        reading = self._scorer.read(queries)
        odds, signals, absurd = self._calibration.judge(reading.measures)
        prints = min_hashes(reading, self._depth, secret)
        if absurd.any():  # no honest key sends near copies of these
            prints[absurd] = np.concatenate([exact_hashes(each, secret) for each in queries])[absurd, None]
        weights = np.minimum(reading.lengths, 1.0)  # an empty item says nothing
        if self._remnants is not None and reading.lengths.min() <= self._remnants.most:
            x = np.vstack([each.arrays()["x"] for each in queries])
            weights[self._remnants.among(x, reading.lengths)] = 0
        if queries[0].batch is None:
            source, target = np.hstack([each.edges + at for each, at in zip(queries, starts, strict=True)])
            weights[target[source != target]] *= self._calibration.worth
        strict_log_e = np.log1p(STAKE * (odds / self._strict_divisor - 1))
        return Scores(prints, weights * np.log(odds / self._divisor), signals, weights * strict_log_e)

    def _features(self, query: Query, rows: Ints, secret: bytes) -> list[Array]:
        if query.x is None or not isinstance(self._scorer, RowScorer):
            return []
        words, found = secret_words(secret, query.x.shape[1]), []
        for columns, clear in self._scorer.levels.switched_on(query.x[rows]):
            features = np.empty(len(columns), FEATURE)
            features["print"], features["clear"] = words[columns] >> 48, clear
            found.append(features)
        return found

    def _outliers(self, query: Query, log_e: Array) -> Array | None:
        if self._outlying is None or not (rare := log_e >= self._outlying).any():
            return None
        return np.asarray(rare if query.pairs is None else rare[query.pairs].any(0))


def _count(query: Query) -> int:
    """Of its items."""
    assert query.x is not None
    return len(query.x) if query.batch is None else query.rows


def _enough_real(prints: list[list[int]], real: list[bool]) -> bool:
    """Whether these items alone spare a key the rule on edits."""
    seen: set[int] = set()
    count = 0
    for own, looks_real in zip(prints, real, strict=True):
        count += looks_real and seen.isdisjoint(own)
        if count == ENOUGH_REAL:
            return True
        seen.update(own)
    return False


def _with_unpaid(paid: Judged, groups: list[Judged], within_field: list[bool]) -> Judged:
    """Groups count nearest first, until one looks forged as a whole: what lies behind it is no excuse.

    Nodes outside the receptive field count only then, in case the model sees further than it is known to.
    """
    items, features = paid.items, paid.features
    for group, within in zip(groups, within_field, strict=True):
        forged = log_e_of(group.items)[0].sum() > 0
        if not (forged or within):
            break
        counted = group.items[: None if forged else MAX_COVER].copy()
        counted["letter"] += UNPAID
        if group.features:
            none = [np.empty(0, FEATURE)] * (len(items) - len(features))
            features = [*features, *none, *group.features[: len(counted)]]
        items = np.concatenate([items, counted])
        if forged:
            break
    return Judged(items, features, paid.outliers)
