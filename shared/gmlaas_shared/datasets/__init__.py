"""Datasets by name or from a victim's folder, in one shape for every task."""

from pathlib import Path

from gmlaas_shared.card import Task
from gmlaas_shared.datasets.dataset import Dataset
from gmlaas_shared.datasets.links import link_dataset
from gmlaas_shared.datasets.named import load_named
from gmlaas_shared.errors import GmlaasError
from gmlaas_shared.modelfile import MANIFEST, read_info, read_tensors

__all__ = ["Dataset", "load_dataset", "stored_dataset"]


def load_dataset(source: str | Path, task: Task = "node") -> Dataset:
    """A named dataset, or the one stored in a victim's folder."""
    data = stored_dataset(Path(source)) if (Path(source) / MANIFEST).is_file() else load_named(str(source))
    if (data.task, task) == ("node", "link"):
        return link_dataset(data)
    if data.task != task:
        raise GmlaasError(f"{source} is a dataset for the {data.task} task, not the {task} task")
    return data


def stored_dataset(victim: Path) -> Dataset:
    tensors, info = read_tensors(victim, "data"), read_info(victim)
    return Dataset(name=info.notes["dataset"], classes=info.spec.classes, **tensors)
