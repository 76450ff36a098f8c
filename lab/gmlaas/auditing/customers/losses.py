"""What one honest client lost, by class."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from gmlaas.auditing.report import ClassCount, Customer, HonestResult
from gmlaas.trials.honest import Session
from gmlaas_shared.errors import BudgetSpent, TooLarge

Mask = NDArray[np.bool_]


class Rows:
    """A session, item by item. A refused item has its undefended answer in `served`."""

    def __init__(self, session: Session, near_ties: bool) -> None:
        exchanges, self._kind = session.exchanges, session.kind
        sizes = [each.request.query.rows for each in exchanges]
        self.truth = np.concatenate([each.request.truth for each in exchanges])
        self.undefended = np.concatenate([each.request.undefended.labels for each in exchanges])
        self.served = np.concatenate([(each.served or each.request.undefended).labels for each in exchanges])
        self.refused = np.repeat([each.served is None for each in exchanges], sizes)
        self.over_limits = np.repeat([each.refusal in (BudgetSpent, TooLarge) for each in exchanges], sizes)
        same = np.isclose(self.served, self.undefended, rtol=1e-3, atol=1e-4)  # values may be summed anew
        self.changed = ~same.reshape(len(same), -1).all(1)
        self._costs = None  # of each changed answer, by the model's own probabilities
        if near_ties and self.truth.ndim == 1:
            probs = np.vstack([each.request.undefended.probs for each in exchanges])  # type: ignore[misc]
            self._costs = probs.max(1) - probs[np.arange(len(probs)), self.served]

    def count(self, name: str, members: Mask) -> ClassCount:
        """A refusal is a whole loss, even where the model would have been wrong."""
        answered, refused = members & ~self.refused, int((members & self.refused).sum())
        lost = float(refused)
        changed = int((members & self.changed).sum())
        if self._costs is not None:
            lost += float(self._costs[members].sum())
        elif changed:
            before, after = (self._accuracy(labels, answered) for labels in (self.undefended, self.served))
            lost += (before - after) * answered.sum()
        # Rounded, so that a loss of exactly --max-loss does not exceed it by an error of subtraction.
        loss = round(lost / members.sum(), 9)
        return ClassCount(name=name, items=members.sum(), refused=refused, changed=changed, loss=loss)

    def _accuracy(self, labels: NDArray[Any], members: Mask) -> float:
        return self._kind.agreement(torch.from_numpy(labels[members]), torch.from_numpy(self.truth[members]))


def customer_of(
    name: str, session: Session, class_names: Sequence[str], *, mixed: bool = False, near_ties: bool = False
) -> Customer:
    """`mixed` traffic may be that of several clients, so it is judged by its worst class.

    `near_ties`: there are no true labels, and the policy changes only answers that the model doubts.
    """
    rows = Rows(session, near_ties)
    whole = rows.count(name, np.ones(len(rows.truth), bool))
    present: list[int] = np.unique(rows.truth).tolist() if rows.truth.ndim == 1 else []
    classes = [rows.count(class_names[number], rows.truth == number) for number in present]
    return Customer(
        **whole.model_dump(exclude={"loss"}),
        over_limits=rows.over_limits.sum(),
        flagged=session.flagged,
        loss=max(count.loss for count in [whole, *classes * mixed]),
        classes=classes,
    )


def summary_of(session: Session) -> HonestResult:
    answered, measured = session.answered, {}
    if answered:
        milliseconds = [1000 * each.latency for each in answered]
        measured = {
            "accuracy": session.accuracy(),
            "loss": round(session.undefended_accuracy(answered) - session.accuracy(), 9),
            "median_ms": float(np.median(milliseconds)),
            "p95_ms": float(np.percentile(milliseconds, 95)),
        }
    return HonestResult(
        requests=len(session.exchanges),
        queries=sum(each.request.query.rows for each in session.exchanges),
        served=len(answered),
        flagged=session.flagged,
        **measured,
    )
