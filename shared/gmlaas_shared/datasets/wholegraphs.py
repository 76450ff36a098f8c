"""Datasets whose rows are whole graphs: their sources, folds and class subsets."""

from dataclasses import replace
from itertools import compress

import torch
import torch.nn.functional as F
from torch import Tensor

from gmlaas_shared.datasets.dataset import SPLIT_SEED, UNLABELLED, Dataset, is_labelled
from gmlaas_shared.errors import BadSetting
from gmlaas_shared.graphs.tensors import Graph

FOLDS = 10
DEGREE_COLUMNS = 16


def degree_features(edge_index: Tensor, nodes: int) -> Tensor:
    """For graphs without features: one-hot `floor(2 log2(1 + degree))`, the same columns in every set."""
    squares = (1 + edge_index[1].bincount(minlength=nodes)).square()
    columns = torch.bucketize(squares, 2 ** torch.arange(1, DEGREE_COLUMNS), right=True)
    return F.one_hot(columns, DEGREE_COLUMNS).float()


def pixel_graphs(images: Tensor, y: Tensor, name: str) -> Dataset:
    """Each square image as a graph of its pixels with at least half of full ink, joined where they touch.

    A node's features are its one-hot row, its one-hot column and its ink.
    """
    inked, side = images >= 0.5, images.shape[1]
    batch, row, column = inked.nonzero().T
    x = torch.cat([F.one_hot(row, side), F.one_hot(column, side), images[inked][:, None]], dim=1)
    numbers = inked.flatten().cumsum(0).view_as(inked)
    ids = F.pad(numbers * inked, (1, 1, 1, 1)) - 1  # -1 where there is no ink
    steps = [(down, right) for down in range(3) for right in range(3) if (down, right) != (1, 1)]
    around = torch.stack([ids[batch, row + down, column + right] for down, right in steps], dim=1)
    edges = torch.stack([(around >= 0).nonzero()[:, 0], around[around >= 0]])
    train, val, test = fold_split(y, 0)
    return Dataset(name, int(y.max()) + 1, Graph(x, edges, batch=batch), y, train, val, test)


def with_fold(data: Dataset, fold: int) -> Dataset:
    """Test on tenth number `fold`, and validate on the next."""
    if fold not in range(FOLDS):
        raise BadSetting(f"fold must be from 0 to {FOLDS - 1}, not {fold}")
    train, val, test = fold_split(data.y, fold)
    return replace(data, train=train, val=val, test=test)


def with_classes(data: Dataset, listed: str) -> Dataset:
    """Only the graphs of the classes in a list like `0,1,2`, which are renumbered in that order.

    Each graph stays in its part of the split, so a pool cut from any subset misses every subset's test set.
    """
    if data.kind != "classes":
        raise BadSetting(f"{data.name}:{listed} asks for some classes, but {data.name} has {data.kind}")
    names = listed.split(",")
    known = set(map(str, range(data.classes)))
    if len(names) < 2 or len(set(names)) != len(names) or not set(names) <= known:
        raise BadSetting(
            f"{data.name}:{listed} must list two or more different classes from 0 to {data.classes - 1}, "
            f"as in {data.name}:0,1"
        )
    labels = torch.full((data.classes + 1,), UNLABELLED)  # the last is for graphs without a class
    labels[list(map(int, names))] = torch.arange(len(names))
    kept = labels[data.y] >= 0
    train, val, test = ((kept.cumsum(0) - 1)[rows[kept[rows]]] for rows in (data.train, data.val, data.test))
    graphs, y = data.graph.take(kept.nonzero().flatten()), labels[data.y[kept]]
    class_names = tuple(data.class_names[int(name)] for name in names if data.class_names)
    ids = tuple(compress(data.ids, kept.tolist()))
    subset = Dataset(f"{data.name}:{listed}", len(names), graphs, y, train, val, test, class_names, ids)
    return replace(subset, categories=data.categories, edge_categories=data.edge_categories)


def fold_split(y: Tensor, fold: int) -> list[Tensor]:
    """Each class is shuffled and dealt into the tenths in turn. Other kinds are dealt as one class."""
    if y.ndim > 1:
        y = torch.where(is_labelled(y), 0, UNLABELLED)
    shuffled = torch.randperm(len(y), generator=torch.Generator().manual_seed(SPLIT_SEED))
    place = shuffled[y[shuffled].argsort(stable=True)].argsort()
    tenth = (place - (y == UNLABELLED).sum() - fold) % FOLDS
    return [(mask & (y != UNLABELLED)).nonzero().flatten() for mask in (tenth > 1, tenth == 1, tenth == 0)]
