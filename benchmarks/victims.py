"""The models that are served. They are trained on first use, and kept in out/benchmarks/."""

import inspect
from collections.abc import Mapping
from pathlib import Path

import torch

import gmlaas
from benchmarks.apps.plain import BY_TASK
from benchmarks.stack import ROOT
from gmlaas_shared.card import Task
from gmlaas_shared.datasets import stored_dataset

CACHE = ROOT / "out/benchmarks"


def victims(datasets: Mapping[Task, str]) -> dict[Task, Path]:
    """For each task, the default victim on its dataset, in a folder named after the task."""
    folders = {task: CACHE / dataset / task for task, dataset in datasets.items()}
    for task, folder in folders.items():
        if not folder.exists():
            gmlaas.train(datasets[task], task=task, out=folder, device="cpu")
    return folders


def import_plain(model: torch.nn.Module, victim: Path, out: Path) -> Path:
    """A victim's plain twin, as `gmlaas import` makes a victim of it."""
    torch.save(model.state_dict(), weights := out.with_suffix(".pt"))
    spec = gmlaas.load_model(victim).spec
    outputs = {"node": {"outputs": spec.classes}, "link": {}, "graph": {"classes": spec.classes}}[spec.task]
    sizes = {"features": spec.features, **outputs}
    factory = f"{inspect.getfile(type(model))}:{type(model).__name__}"
    gmlaas.import_model(factory, weights=weights, dataset=victim, out=out, arguments=sizes)
    return out


def save_plain(folders: Mapping[Task, Path], file: Path) -> Path:
    """The same weights under the plain PyG models' names, as `apps.answering.Models` loads them."""
    saved = {}
    for task, folder in folders.items():
        trained, data = gmlaas.load_model(folder), stored_dataset(folder)
        sizes = [data.x.shape[1], *[data.classes] * (task != "link")]
        weights = BY_TASK[task](*sizes).state_dict()
        names = [name for name in weights if not name.endswith(".eps")]  # GIN-0 leaves these at 0
        weights.update(zip(names, trained.state_dict().values(), strict=True))
        saved[task] = {"sizes": sizes, "weights": weights, "hosted": (data.x, data.edge_index)}
    torch.save(saved, file)
    return file
