"""Telling swapped classes from a weak model."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from gmlaas_server.offline.importing.order import BestOrder


def order_of(counts, task="node"):
    """From the number of rows with each label (down) and each answer (across)."""
    counts, classes = torch.as_tensor(counts), len(counts)
    cells = torch.repeat_interleave(counts.flatten())
    data = SimpleNamespace(classes=classes, task=task, class_name=lambda label: f"c{label}")
    return BestOrder(F.one_hot(cells % classes, classes), cells // classes, data)


MANY = 50 * torch.eye(40).long() + torch.eye(40).long().roll(3, 1)
SOUND = {
    "even": [[45, 5], [5, 45]],
    "weak": [[65, 35], [35, 65]],
    "tiny": [[4, 0], [0, 4]],
    "a rare class that is seldom found": [[990, 0], [7, 3]],
    "a rare class that is often guessed": [[500, 400], [5, 95]],
    "two rare classes": [[18, 1, 1], [1, 8, 1], [5, 5, 2000]],
    "many classes": MANY,
}


@pytest.mark.parametrize("counts", SOUND.values(), ids=SOUND)
def test_two_swapped_columns_are_plain(counts):
    counts = torch.as_tensor(counts)
    swapped = order_of(counts[:, [1, 0, *range(2, len(counts))]])
    assert swapped.is_plainly_right and swapped.option.startswith("--classes c1,c0")
    assert not order_of(counts).is_far_better


WEAK = {
    "always the common class": [[900, 0], [100, 0]],
    "always the rare class": [[0, 900], [0, 100]],
    "mostly the rare class": [[200, 700], [15, 85]],
    "a little under chance": [[46, 54], [53, 47]],
    "too few rows to tell": [[1, 3], [3, 1]],
    "one class taken for another": [[90, 5, 5], [80, 10, 10], [5, 5, 90]],
    "untrained": [[5, 40, 30, 25], [35, 10, 30, 25], [25, 30, 10, 35], [25, 25, 40, 10]],
}


@pytest.mark.parametrize("counts", WEAK.values(), ids=WEAK)
def test_a_weak_model_is_not_taken_for_a_swapped_one(counts):
    assert not order_of(counts).is_plainly_right


def test_a_link_model_has_one_order():
    assert not order_of([[0, 50], [50, 0]], "link").is_far_better
