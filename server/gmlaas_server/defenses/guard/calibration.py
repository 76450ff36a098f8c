"""From an item's measures to an e-value: a number whose mean is at most 1 for every honest customer."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.stats import rankdata
from sklearn.linear_model import LogisticRegression

from gmlaas_server.defenses.guard.parts import Array, Part
from gmlaas_shared.query import Ints

LEAST, MOST = 0.1, 40.0  # of one item's odds, so that no single item decides anything
EXTRA = 10.0  # the odds of an item that is added to each segment, which protects the small ones
ROUNDS = 4
SEVERE = 0.5  # under a severe drift, only this power of the e-values must have a mean of at most 1
MARGIN = 2.0  # an item whose log odds pass every real one's by this much is absurd


@dataclass(frozen=True)
class Odds(Part):
    """For each kind of forgery, the log odds that an item is one and not real, by quadratic regression."""

    bounds: Array  # [2, measures]; past what it has seen, a quadratic is not to be trusted
    centre: Array
    scale: Array
    forms: Array  # [forgeries, measures + 1, measures + 1]

    @classmethod
    def empty(cls, points: Array) -> Self:
        """With no forms yet, for measures like these."""
        return cls(
            np.quantile(points, [0.001, 0.999], axis=0), points.mean(0), points.std(0) + 1e-6, points[:0]
        )

    def regression(self, real: Array, weights: Array, forged: Array) -> Array:
        """One form. `weights` are those of the real items, and add up to 1."""
        terms = self._terms(np.concatenate([real, forged]))
        upper = np.triu_indices(terms.shape[1])
        model = LogisticRegression(alpha=1 / 3000, solver="newton-cholesky", fit_intercept=False)
        model.fit(
            terms[:, upper[0]] * terms[:, upper[1]],
            np.arange(len(terms)) >= len(real),
            np.append(weights, np.full(len(forged), 1 / len(forged))),
        )
        form = np.zeros((terms.shape[1],) * 2)
        form[upper] = model.coef_[0]
        return form

    def log(self, measures: Array) -> Array:
        """[forgeries, items]"""
        terms = self._terms(measures)
        return np.asarray((terms @ self.forms * terms).sum(2))

    def _terms(self, measures: Array) -> Array:
        terms = np.ones((len(measures), len(self.centre) + 1))
        low, high = self.bounds[0], self.bounds[1]
        raised = np.maximum(measures, low)
        bounded = np.minimum(raised, high)
        terms[:, 1:] = (bounded - self.centre) / self.scale
        return terms


@dataclass(frozen=True)
class Calibration(Part):
    """Scales the odds down until their mean is at most 1 for each segment of real items, under each drift."""

    odds: Odds
    discounts: Array  # [forgeries], so that a kind which real items resemble does not weaken the others
    absurd: Array  # [forgeries]
    real: Array  # the odds of held-out real items, sorted
    worst: Array  # the highest mean of any segment under any drift
    worth: Array  # of a node that has neighbours, against an independent one

    @classmethod
    def fit(cls, mild: Array, severe: Array, forged: list[Array], segments: Array, edges: Ints) -> Self:
        """`mild` and `severe` are [drifts, items, measures]. `segments` is a mask, [segments, items]."""
        real, powers = np.concatenate([mild, severe]), np.repeat([1, SEVERE], [len(mild), len(severe)])
        points, shares = real.reshape(-1, real.shape[2]), segments / segments.sum(1, keepdims=True)
        forms, discounts = [], []
        plain = Odds.empty(np.concatenate([points, *forged]))
        for each in forged:
            # The best test is the one against the hardest customers, so those gain weight in each round.
            weights = np.outer(powers**2, np.ones(len(segments)))
            weights /= weights.sum()
            for _ in range(ROUNDS):
                form = plain.regression(points, (weights @ shares).ravel(), each)
                odds = _bounded(replace(plain, forms=form[None]).log(points)).reshape(len(real), -1)
                means = _means(odds, powers, segments)
                weights *= means**2
                weights /= weights.sum()
            forms.append(form)
            discounts.append(max(1, means.max()))
        fitted = replace(plain, forms=np.array(forms))
        log_odds = fitted.log(points)
        combined = (_bounded(log_odds) / np.array(discounts)[:, None]).max(0).reshape(len(real), -1)
        return cls(
            odds=fitted,
            discounts=np.array(discounts),
            absurd=np.maximum(log_odds.max(1), np.log(MOST)) + MARGIN,
            real=np.sort(combined[0]),
            worst=np.array(max(1, _means(combined, powers, segments, EXTRA / min(discounts)).max())),
            worth=np.array(_worth(combined[0], edges)),
        )

    def divisor(self, slack: float) -> float:
        """Turns odds into e-values, also for a customer who sends only the strangest 1 / `slack` of items."""
        strangest = self.real[-max(1, round(len(self.real) / slack)) :]
        return max(float(self.worst), float(strangest.mean()))

    def judge(self, measures: Array) -> tuple[Array, Ints, Array]:
        """Each item's odds, the kind of forgery that it is most like, and whether it is absurd."""
        log_odds = self.odds.log(measures)
        bounded = _bounded(log_odds) / self.discounts[:, None]
        return bounded.max(0), bounded.argmax(0), np.asarray((log_odds > self.absurd[:, None]).any(0))


def _bounded(log_odds: Array) -> Array:
    ceiling = np.log(MOST)
    capped: Array = np.minimum(log_odds, ceiling)
    odds: Array = np.exp(capped)
    return np.asarray(np.maximum(odds, LEAST))


def _means(odds: Array, powers: Array, segments: Array, extra: float = EXTRA) -> Array:
    """[drifts, segments], from [drifts, items]: the mean of each drift's power of the odds, as odds again."""
    powers = powers[:, None]
    raised: Array = odds**powers
    sums: Array = raised @ segments.T + extra**powers
    means: Array = sums / (segments.sum(1) + 1)
    return np.asarray(means ** (1 / powers))


def _worth(odds: Array, edges: Ints) -> float:
    """Strange nodes come in clusters. This is the effective sample size of a chain with their correlation."""
    ends = (rankdata(odds) / len(odds) - 0.5)[edges]
    alike = np.clip((ends[0] @ ends[1]) / max((ends**2).sum() / 2, 1e-9), 0, 0.9)
    return float((1 - alike) / (1 + alike))
