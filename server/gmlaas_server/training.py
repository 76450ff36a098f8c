"""Victim training: one full-batch loop for every task."""

import copy
from pathlib import Path

import torch
import torch.nn.functional as F

from gmlaas_server.devices import pick_device
from gmlaas_shared.backbones import Network, Spec
from gmlaas_shared.card import Task
from gmlaas_shared.datasets import Dataset, load_dataset
from gmlaas_shared.datasets.links import with_fresh_negatives
from gmlaas_shared.folders import require_free
from gmlaas_shared.modelfile import ModelInfo, save_model

MIN_EPOCHS = 200
PATIENCE = 50  # past MIN_EPOCHS, stop after this many without a better validation score


def train(
    dataset: str | Path = "digits",
    *,
    out: Path | str,
    task: Task = "node",
    arch: str = "gcn",
    hidden: int = 64,
    layers: int = 2,
    epochs: int = 1000,
    seed: int = 0,
    device: str = "auto",
) -> ModelInfo:
    """Train a victim for at most `epochs`, and save its best validation epoch, with its data, to `out`."""
    require_free(Path(out))
    target = pick_device(device)
    data = load_dataset(dataset, task).to(target)
    spec = Spec(
        task=task, arch=arch, features=data.x.shape[1], classes=data.classes, hidden=hidden, layers=layers
    )
    torch.manual_seed(seed)
    model = Network(spec, dropout=0.5).to(target)
    best_epoch = _fit(model, data, epochs)
    notes = {
        "dataset": data.name,
        "seed": seed,
        "epoch": best_epoch,
        "val_accuracy": _accuracy(model, data, data.val),
        "accuracy": _accuracy(model, data, data.test),
        "majority_rate": int(data.y[data.test].bincount().max()) / len(data.test),
    }
    return save_model(Path(out), model, notes, data.tensors())


def _fit(model: Network, data: Dataset, epochs: int) -> int:
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4, fused=True)
    best, best_epoch, best_weights = -1.0, 0, model.state_dict()
    for epoch in range(1, epochs + 1):
        optimizer.zero_grad()
        logits = model.train()(**with_fresh_negatives(data).inputs())
        F.cross_entropy(logits[data.train], data.y[data.train]).backward()
        optimizer.step()
        if (score := _accuracy(model, data, data.val)) > best:
            best, best_epoch, best_weights = score, epoch, copy.deepcopy(model.state_dict())
        if epoch >= max(MIN_EPOCHS, best_epoch + PATIENCE):
            break
    model.load_state_dict(best_weights)
    return best_epoch


@torch.no_grad()
def _accuracy(model: Network, data: Dataset, rows: torch.Tensor) -> float:
    return int((model.eval()(**data.inputs())[rows].argmax(1) == data.y[rows]).sum()) / len(rows)
