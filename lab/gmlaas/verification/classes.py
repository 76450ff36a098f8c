"""Matching a suspect's classes to the victim's, on items of the owner's that are far from any tie."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment

from gmlaas_server.defenses.tiebreak.band import WIDEST, own_logits
from gmlaas_server.defenses.tiebreak.ties import gaps
from gmlaas_server.inference.predictor import Predictor
from gmlaas_shared.query import Floats, Ints, Query

CANDIDATES = 2000
PROBES, LEAST_PER_CLASS = 100, 4
# A class keeps its number unless another fits better by this much, as a poor surrogate may fit any by chance.
KEEPING = 0.25
# And all keep their numbers unless the matching fits this well, or better by this much, on average.
GOOD_FIT, CLEAR_GAIN = 0.6, 0.3


class ClassProbes(NamedTuple):
    queries: list[Query]
    logits: Floats  # the victim's
    multi_label: bool

    def match(self, answered: Ints, scores: Floats) -> Ints:
        """For each of the victim's outputs the suspect's, or -1, given its `scores` on those probes."""
        true = self.logits[answered]
        if self.multi_label:
            fits = _standardised(true > 0).T @ _standardised(scores > 0) / len(true)
        else:
            counts = _one_hot(true).T @ _one_hot(scores)
            fits = counts / counts.sum(1, keepdims=True).clip(min=1)
            fits[~counts.any(1)] = fits[counts.any(1)].mean(0)  # a class with no probe fits as any would
        matched = np.full(len(fits), -1)
        own, others = linear_sum_assignment(fits + KEEPING * np.eye(*fits.shape), maximize=True)
        fit, numbers = fits[own, others].mean(), np.arange(min(fits.shape))
        if fit >= GOOD_FIT or fit >= fits[numbers, numbers].mean() + CLEAR_GAIN:
            matched[own] = others
        else:
            matched[numbers] = numbers
        return matched


def class_probes(victim: Predictor) -> ClassProbes:
    """The same for every suspect and every store."""
    data, multi_label = victim.data, victim.network.spec.kind == "labels"
    rows = data.train if data.task == "graph" else torch.arange(len(data.y))
    rows = rows[:: max(1, len(rows) // CANDIDATES)]
    logits = own_logits(victim, rows).numpy()
    own = gaps(logits, multi_label)
    clear = (-own).argsort(kind="stable")[: int((own >= min(WIDEST, float(np.median(own)))).sum())]
    if multi_label:
        chosen = clear[:: max(1, len(clear) // PROBES)]
    else:
        each, labels = max(LEAST_PER_CLASS, PROBES // logits.shape[1]), logits[clear].argmax(1)
        by_class = [clear[labels == label][:each] for label in range(logits.shape[1])]
        # The classes take turns, in case only the first probes are answered.
        turns = np.concatenate([np.arange(len(own)) for own in by_class])
        chosen = np.concatenate(by_class)[turns.argsort(kind="stable")]
    return ClassProbes([_own_query(victim, int(row)) for row in rows[chosen]], logits[chosen], multi_label)


def renumbered(scores: Floats, matched: Ints, multi_label: bool) -> Floats:
    """A suspect's scores in the victim's order. A row whose best class is none of the victim's gets zeros."""
    if multi_label:
        return np.where(matched >= 0, scores[:, matched], 0)
    ordered = np.where(matched >= 0, scores[:, matched], scores.min(1, keepdims=True))
    return np.where(np.isin(scores.argmax(1), matched)[:, None], ordered, 0)


def _own_query(victim: Predictor, row: int) -> Query:
    data = victim.data
    if data.task == "graph":
        return data.graph.take(np.array([row])).query()
    return Query(nodes=np.array([row])) if data.pairs is None else Query(pairs=data.pairs[:, [row]].numpy())


def _one_hot(scores: Floats) -> Floats:
    return np.eye(scores.shape[1], dtype=np.float32)[scores.argmax(1)]


def _standardised(labels: np.ndarray) -> Floats:
    return np.asarray((labels - labels.mean(0)) / labels.std(0).clip(min=1e-6))
