"""Datasets by name, from a user's files or from a victim's folder, in one shape for every task."""

from pathlib import Path

from gmlaas_shared.card import Task
from gmlaas_shared.datasets.dataset import CODES, LABELLING, Batch, Dataset
from gmlaas_shared.datasets.files.formats import find_source, revision
from gmlaas_shared.datasets.links import link_dataset
from gmlaas_shared.datasets.named import is_named, load_named
from gmlaas_shared.datasets.wholegraphs import with_classes, with_fold
from gmlaas_shared.errors import BadSetting
from gmlaas_shared.graphs.tensors import Graph
from gmlaas_shared.models.folder import MANIFEST, read_info, read_names, read_tensors

__all__ = ["Batch", "Dataset", "load_dataset", "revision", "stored_dataset"]


def load_dataset(source: str | Path, task: Task | None = None, fold: int | None = None) -> Dataset:
    """A dataset by name, a user's files or a victim's stored data, for its own task unless told otherwise.

    Graph datasets have ten folds: by default a named one is split as fold 0, and a stored one as it was.
    `NAME:0,1,2` keeps only the graphs of those classes.
    """
    name, colon, listed = str(source).rpartition(":")
    is_subset = colon and "/" not in listed and not Path(source).exists()
    name, classes = (name, listed) if is_subset else (str(source), None)
    data = _open(name, task)
    if (data.task, task) == ("node", "link"):
        data = link_dataset(data)
    if task not in (None, data.task):
        raise BadSetting(f"{source} is a dataset for the {data.task} task, not the {task} task")
    if data.task != "graph" and (fold, classes) != (None, None):
        asked = "folds" if classes is None else "class subsets"
        raise BadSetting(f"{asked} are for the graph task, but {source} is loaded for the {data.task} task")
    if fold is not None:
        data = with_fold(data, fold)
    return data if classes is None else with_classes(data, classes)


def stored_dataset(victim: Path) -> Dataset:
    tensors, info, names = read_tensors(victim, "data"), read_info(victim), read_names(victim)
    class_names, ids = (tuple(names.get(key, ())) for key in ("classes", "ids"))
    y, train, val, test = (tensors.pop(name) for name in LABELLING)
    codes = [tuple(tensors.pop(name).tolist()) if name in tensors else () for name in CODES]
    name, graph, spec = info.notes["dataset"], Graph(**tensors), info.spec
    return Dataset(name, spec.classes, graph, y, train, val, test, class_names, ids, spec.kind, *codes)


def _open(name: str, task: Task | None) -> Dataset:
    if (Path(name) / MANIFEST).is_file():
        return stored_dataset(Path(name))
    if files := find_source(Path(name)):
        return files.load(task)
    if Path(name).exists() and not is_named(name):
        from gmlaas_shared.datasets.files.layout import (
            explain,
        )  # a dataset's name should not import the parsers

        raise explain(Path(name))
    return load_named(name, task)
