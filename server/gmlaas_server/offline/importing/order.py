"""Whether a model's columns are in the order of the dataset's classes."""

import csv
import io
import shlex

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from gmlaas_shared.datasets import Dataset

NOTABLE_GAIN = 0.1  # in accuracy over all rows
PLAIN_GAIN = 0.25  # in accuracy or mean recall, over the classes that change places
GOOD_ACCURACY = 0.5  # some order lifts even an untrained model, but seldom this far
SIGNIFICANT = 2.5  # standard deviations


class BestOrder:
    """The class for each column under which the model is right most often."""

    def __init__(self, logits: Tensor, labels: Tensor, data: Dataset) -> None:
        self._data, classes = data, data.classes
        cells = labels * classes + logits.argmax(1)
        self._counts = cells.bincount(minlength=classes**2).view(classes, -1).numpy()  # [label, column]
        # A class keeps its column in a tie. A link model has no other order.
        bonus = np.eye(classes) * (len(labels) + 1 if data.task == "link" else 0.5 / classes)
        self._columns = linear_sum_assignment(self._counts + bonus, maximize=True)[1]  # of each class
        self._right = self._counts[range(classes), self._columns]

    @property
    def option(self) -> str:
        """As typed in a shell."""
        line = io.StringIO()
        csv.writer(line).writerow(self._data.class_name(int(label)) for label in self._columns.argsort())
        return f"--classes {shlex.quote(line.getvalue().rstrip())}"

    @property
    def is_far_better(self) -> bool:
        gain = (self._right.sum() - self._counts.trace()) / self._counts.sum()
        return bool(gain >= NOTABLE_GAIN) or self.is_plainly_right

    @property
    def is_plainly_right(self) -> bool:
        """Each group of classes that change places is judged alone, so that rare ones count too."""
        is_good = self._right.sum() >= GOOD_ACCURACY * self._counts.sum()
        count, groups = connected_components(np.eye(len(self._columns))[self._columns])
        return bool(is_good) and any(self._is_swapped(groups == group) for group in range(count))

    def _is_swapped(self, members: NDArray[np.bool_]) -> bool:
        labels = np.flatnonzero(members & self._counts.any(1))
        if len(labels) < 2:
            return False
        counts = self._counts[labels]
        sizes, identity = counts.sum(1), np.eye(len(self._counts))
        # What the new order does to a row, by label and column: 1 makes it right, and -1 wrong.
        effects = identity[self._columns[labels]] - identity[labels]
        gains = (counts * effects).sum(1)
        is_large = max(gains.sum() / sizes.sum(), (gains / sizes).mean()) >= PLAIN_GAIN
        is_good = self._right[labels].sum() >= GOOD_ACCURACY * sizes.sum()
        # A model that favours one column gains by chance. It would gain as much if its answers were shuffled.
        shares = counts.sum(0) / sizes.sum()
        chance, variance = effects @ shares, effects**2 @ shares - (effects @ shares) ** 2
        excess, deviation = (gains / sizes - chance).sum(), np.sqrt((variance / sizes).sum())
        return bool(is_large and is_good and deviation > 0 and excess > SIGNIFICANT * deviation)
