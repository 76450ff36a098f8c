"""Fitting the detector to a model's own data."""

import numpy as np
import torch

from gmlaas_server.defenses.base import State
from gmlaas_server.defenses.guard.calibration import Calibration
from gmlaas_server.defenses.guard.drifts import FeatureSizes, mild_drifts, severe_drifts
from gmlaas_server.defenses.guard.graphs import GraphScorer
from gmlaas_server.defenses.guard.parts import Array
from gmlaas_server.defenses.guard.prints import enough_depth, min_hashes
from gmlaas_server.defenses.guard.rows import RowScorer
from gmlaas_server.inference.predictor import Predictor
from gmlaas_shared.datasets import Dataset
from gmlaas_shared.datasets.dataset import UNLABELLED
from gmlaas_shared.errors import Unsupported
from gmlaas_shared.query import Ints, Query

FOLDS = 8
FORGED = 4  # of each kind, for each real item
MIN_REAL = 100
MAX_REAL = 8192  # items to learn from
MAX_HELD_OUT = 2400  # of those, to calibrate on
RESERVED = 100  # items of each class that come before any class's further ones
SIZE_CUTS = (0.03, 0.1, 0.3, 0.7, 0.9, 0.97)  # quantiles between the segments of graphs by size


def scorer_for(data: Dataset) -> type[RowScorer] | type[GraphScorer]:
    return GraphScorer if data.task == "graph" else RowScorer


def fit_detector(victim: Predictor, missing: float) -> State:
    """Every real item is measured by a scorer that has not seen it, as it is and under each drift.

    Customers also send the very items that the final scorer has learned, which fit it better than new ones
    ever do. So that scorer measures them too.

    The draws are fixed: they hide nothing, and replicas that each fit a detector must agree.
    """
    data, random, kind = victim.data, np.random.default_rng(0), scorer_for(victim.data)
    items, classes = _real_items(victim, random)
    everything = _query(data, items)
    assert everything.x is not None
    columns, held_out = FeatureSizes.of(everything.x), items[:MAX_HELD_OUT]
    folds = [np.arange(start, len(held_out), FOLDS) for start in range(FOLDS)]
    mild: list[Array] = []
    severe: list[Array] = []
    forged: list[list[Array]] = [[] for _ in kind.FORGERIES]
    for fold in folds:
        scorer = kind.fit(_query(data, np.delete(items, fold)), random)
        query = _query(data, held_out[fold])
        mild.append(_measures(scorer, mild_drifts(query, columns, missing, random)))
        severe.append(_measures(scorer, severe_drifts(query, columns, random)))
        for found, forge in zip(forged, kind.FORGERIES.values(), strict=True):
            found.extend(_measures(scorer, [forge(query, random) for _ in range(FORGED)]))

    scorer, order = kind.fit(everything, random), np.concatenate(folds)
    learned = [
        _measures(scorer, mild_drifts(_query(data, held_out[fold]), columns, missing, random))
        for fold in folds
    ]
    reading = scorer.read([everything])
    depth = enough_depth(reading)
    families = min_hashes(reading, depth, b"")[order, 0]
    segments = _segments(data, held_out[order], classes[order], families)
    # A drift is drawn anew for each fold, and a customer is stuck with one draw.
    segments = np.vstack([segments, order % FOLDS == np.arange(FOLDS)[:, None]])
    calibration = Calibration.fit(
        mild=np.vstack([np.hstack(mild), np.hstack(learned)]),
        severe=np.hstack(severe),
        forged=list(map(np.concatenate, forged)),
        segments=segments,
        edges=_edges(data, held_out[order]),
    )
    return scorer.state("scorer") | calibration.state("calibration") | {"depth": torch.tensor(depth)}


def _measures(scorer: RowScorer | GraphScorer, queries: list[Query]) -> Array:
    return np.array([scorer.read([query]).measures for query in queries])


def _real_items(victim: Predictor, random: np.random.Generator) -> tuple[Ints, Ints]:
    """Shuffled, with rare classes early, and the class of each. None is a test item."""
    data = victim.data
    if data.task == "link":  # its test items are pairs, and its nodes have no class
        items, classes = np.arange(len(data.x)), np.zeros(len(data.x), np.int64)
    else:
        items = data.rows_except(data.test).cpu().numpy()
        classes = data.y.cpu().numpy()[items]
        if (unlabelled := np.flatnonzero(classes == UNLABELLED)).size:
            rows = items[unlabelled]
            asked = _query(data, rows) if data.task == "graph" else Query(nodes=rows)
            classes[unlabelled] = victim.logits(asked).argmax(1)
    if len(items) < MIN_REAL:
        raise Unsupported(f"the detector needs {MIN_REAL} real items outside the test set, not {len(items)}")
    order = random.permutation(len(items))
    late = np.ones(len(items), bool)
    for label in np.unique(classes):
        late[np.flatnonzero(classes[order] == label)[:RESERVED]] = False
    order = order[np.argsort(late, kind="stable")[:MAX_REAL]]
    return items[order], classes[order]


def _query(data: Dataset, items: Ints) -> Query:
    rows = data.test.new_tensor(items)
    return data.graph.take(rows).query() if data.task == "graph" else Query(data.x[rows].cpu().numpy())


def _segments(data: Dataset, items: Ints, classes: Ints, families: Array) -> Array:
    """[segments, items]: what one customer might confine itself to."""
    segments = [classes == label for label in np.unique(classes)]
    if data.batch is not None:
        sizes = data.batch.bincount().cpu().numpy()[items]
        bands = np.quantile(sizes, SIZE_CUTS).searchsorted(sizes)
        segments += [bands == band for band in np.unique(bands)]
    # Near copies count once, which leaves a larger share of unusual items. So each segment is also thinned.
    for members in list(map(np.flatnonzero, segments)):
        firsts = members[np.unique(families[members], return_index=True)[1]]
        segments.append(np.isin(np.arange(len(items)), firsts))
    return np.array(segments)


def _edges(data: Dataset, items: Ints) -> Ints:
    """Those between these items, by position. Graphs have none."""
    if data.task == "graph":
        return np.empty((2, 0), np.int64)
    edges = data.graph.subgraph(items).edge_index.cpu().numpy()
    return np.asarray(edges[:, edges[0] != edges[1]])
