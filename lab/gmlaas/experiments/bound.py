"""Extraction risk against discrepancy, with the lower bound of TRIDENT's Theorem 2 fitted as in D.7."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray
from scipy.optimize import linprog

from gmlaas.experiments.plots import DPI, plain
from gmlaas.experiments.summary import Group


@dataclass(frozen=True)
class Bound:
    """`risk >= a * victim_risk + b * discrepancy` at every checkpoint."""

    title: str
    discrepancy: NDArray[np.float64]  # the surrogate's loss on test labels less its loss on recent queries
    risk: NDArray[np.float64]  # its loss against the victim's labels on the test set
    victim_risk: float
    a: float
    b: float

    def at(self, discrepancy: NDArray[np.float64]) -> NDArray[np.float64]:
        return self.a * self.victim_risk + self.b * discrepancy


def fit_bound(group: Group) -> Bound | None:
    """The highest line under all checkpoints, or None if the attack reports no `query_loss`.

    The paper calls a and b constants and does not say how it chose them. Their signs are left free here,
    so that the fit can contradict the theorem, which needs both to be positive.
    """
    scores = [
        score for result in group.results for score in result.checkpoints if "query_loss" in score.notes
    ]
    if len(scores) < 2:
        return None
    discrepancy = np.array([score.risk - score.notes["query_loss"] for score in scores])
    risk, victim_risk = np.array([score.extraction_risk for score in scores]), group.results[0].victim_risk
    terms = np.column_stack([np.full(len(risk), victim_risk), discrepancy])
    a, b = linprog(-terms.sum(0), A_ub=terms, b_ub=risk, bounds=(None, None)).x
    names = group.cell.names
    title = f"{names.dataset}, {names.victim}, {names.attack} {names.variant}"
    return Bound(title, discrepancy, risk, victim_risk, a, b)


def plot_bound(path: Path, bounds: list[Bound]) -> None:
    figure = Figure(figsize=(6.5, 4 * len(bounds)), layout="constrained")
    for axes, bound in zip(figure.subplots(len(bounds), squeeze=False)[:, 0], bounds, strict=True):
        span = np.array([bound.discrepancy.min(), bound.discrepancy.max()])
        axes.scatter(bound.discrepancy, bound.risk, s=14, label="checkpoints")
        axes.plot(span, bound.at(span), "C1", label=f"fitted bound: a = {bound.a:.2f}, b = {bound.b:.2f}")
        axes.set(title=plain(bound.title), xlabel="discrepancy (nats)", ylabel="extraction risk (nats)")
        axes.legend(frameon=False)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=DPI)
