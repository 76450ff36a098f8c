"""Fitting the detector to a model's own data."""

import numpy as np
import torch

from gmlaas_server.defenses.base import State
from gmlaas_server.defenses.guard.calibration import Calibration
from gmlaas_server.defenses.guard.drifts import Drifts
from gmlaas_server.defenses.guard.encoding import Encoding
from gmlaas_server.defenses.guard.forgeries import forgeries_for
from gmlaas_server.defenses.guard.graphs import GraphScorer
from gmlaas_server.defenses.guard.items import as_query, real_items, segments_of
from gmlaas_server.defenses.guard.parts import Array
from gmlaas_server.defenses.guard.patterns import GraphsWithPatterns, RowsWithPatterns
from gmlaas_server.defenses.guard.prints import enough_depth, min_hashes
from gmlaas_server.defenses.guard.remnants import Remnants
from gmlaas_server.defenses.guard.rows import RowScorer
from gmlaas_server.inference.predictor import Predictor
from gmlaas_shared.card import Task
from gmlaas_shared.datasets import Dataset
from gmlaas_shared.query import Ints, Query

FOLDS = 8
FORGED = 4  # of each kind, for each real item
MAX_HELD_OUT = 2400  # of the real items, to calibrate on


Scorer = RowScorer | GraphScorer


def scorer_for(task: Task, encoding: Encoding) -> type[Scorer]:
    if task == "graph":
        return GraphScorer if encoding.is_plain else GraphsWithPatterns
    return RowScorer if encoding.is_plain else RowsWithPatterns


def fit_detector(victim: Predictor, missing: float) -> State:
    """Every real item is measured by a scorer that has not seen it, as it is and under each drift.

    Customers also send the very items that the final scorer has learned, which fit it better than new ones
    ever do. So that scorer measures them too.

    The draws are fixed: they hide nothing, and replicas that each fit a detector must agree.
    """
    data, random = victim.data, np.random.default_rng(0)
    encoding = Encoding.of(victim.network.spec, data.x.shape[1])
    kind, forgeries = scorer_for(data.task, encoding), forgeries_for(data.task, encoding).values()

    def query_about(items: Ints) -> Query:
        return as_query(data, items, encoding, random)

    def encoded(query: Query) -> Query:
        return encoding.encoded(query, query.edge_attr)

    def measures(scorer: Scorer, queries: list[Query]) -> Array:
        return np.array([scorer.read([encoded(query)]).measures for query in queries])

    items, classes = real_items(victim, random)
    everything, held_out = query_about(items), items[:MAX_HELD_OUT]
    drifts = Drifts(everything, encoding)
    folds = [np.arange(start, len(held_out), FOLDS) for start in range(FOLDS)]
    queries = [query_about(held_out[fold]) for fold in folds]
    mild: list[Array] = []
    severe: list[Array] = []
    forged: list[list[Array]] = [[] for _ in forgeries]
    for fold, query in zip(folds, queries, strict=True):
        scorer = kind.fit(encoded(query_about(np.delete(items, fold))), encoding, random)
        mild.append(measures(scorer, drifts.mild(query, missing, random)))
        severe.append(measures(scorer, drifts.severe(query, random)))
        for found, forge in zip(forged, forgeries, strict=True):
            found.extend(measures(scorer, [forge(query, encoding, random) for _ in range(FORGED)]))

    everything = encoded(everything)
    scorer, order = kind.fit(everything, encoding, random), np.concatenate(folds)
    learned = [measures(scorer, drifts.mild(query, missing, random)) for query in queries]
    reading = scorer.read([everything])
    depth = enough_depth(reading)
    families = min_hashes(reading, depth, b"")[order, 0]
    segments = segments_of(data, held_out[order], classes[:, order], families)
    # A drift is drawn anew for each fold, and a customer is stuck with one draw.
    segments = np.vstack([segments, order % FOLDS == np.arange(FOLDS)[:, None]])
    calibration = Calibration.fit(
        mild=np.vstack([np.hstack(mild), np.hstack(learned)]),
        severe=np.hstack(severe),
        forged=list(map(np.concatenate, forged)),
        segments=segments,
        edges=_edges(data, held_out[order]),
    )
    state = scorer.state("scorer") | calibration.state("calibration") | {"depth": torch.tensor(depth)}
    remnants = Remnants.fit(everything)
    return state if remnants is None else state | remnants.state("remnants")


def _edges(data: Dataset, items: Ints) -> Ints:
    """Those between these items, by position. Graphs have none."""
    if data.task == "graph":
        return np.empty((2, 0), np.int64)
    edges = data.graph.subgraph(items).edge_index.cpu().numpy()
    return np.asarray(edges[:, edges[0] != edges[1]])
