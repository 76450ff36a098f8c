"""Real data for the attacks that may have it, cut so that no test item is ever asked."""

from pathlib import Path

import torch

from gmlaas_attacker.attacks import Pool
from gmlaas_shared.card import Task
from gmlaas_shared.datasets import load_dataset


def load_pool(source: str | Path, task: Task, *, spare_val: bool = False) -> Pool:
    """The dataset's graph without its labels. Only items outside the test set may be asked.

    A run that is scored on validation items must not ask those either: `spare_val`.
    """
    data = load_dataset(source, task)
    spared = torch.cat([data.test, data.val]) if spare_val else data.test
    askable = torch.ones(len(data.y), dtype=torch.bool).index_fill(0, spared, False).nonzero().flatten()
    return Pool(data.name, data.x, data.edge_index, askable if data.pairs is None else data.pairs[:, askable])
