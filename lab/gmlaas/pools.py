"""Real data for the attacks that may have it, cut so that no test item is ever asked."""

from pathlib import Path

import torch

from gmlaas_attacker.attacks import Pool
from gmlaas_shared.card import Task
from gmlaas_shared.datasets import load_dataset


def load_pool(source: str | Path, task: Task) -> Pool:
    """The dataset's graph without its labels. Only items outside the test set may be asked."""
    data = load_dataset(source, task)
    askable = torch.ones(len(data.y), dtype=torch.bool).index_fill(0, data.test, False).nonzero().flatten()
    return Pool(data.name, data.x, data.edge_index, askable if data.pairs is None else data.pairs[:, askable])
