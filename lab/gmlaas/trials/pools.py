"""Data for the attacks that may have some, cut so that no test item is ever asked."""

import logging
import math
from dataclasses import replace
from pathlib import Path

import orjson
import torch
from torch import Tensor

from gmlaas_attacker.attacks import Attack, Pool
from gmlaas_shared.card import Card, InputSchema
from gmlaas_shared.datasets import Dataset, load_dataset, stored_dataset
from gmlaas_shared.datasets.dataset import SPLIT_SEED
from gmlaas_shared.datasets.foreign import are_held, fit_graph, item_keys, node_keys, overlap, shapes
from gmlaas_shared.errors import BadSetting
from gmlaas_shared.graphs.tensors import Graph
from gmlaas_shared.models.folder import MANIFEST

COMMON = 0.1  # the share of a dataset's graphs from which one shape no longer marks a copy


def pool_for(
    victim: Path, attack: Attack, name: str | None = None, *, spare_val: bool = False
) -> Pool | None:
    """What `attack` may hold against the victim in this folder: the dataset `name`, else the victim's own.

    Only items outside the test set may be asked. A run that is scored on validation items must not ask
    those either: `spare_val`.
    """
    if attack.knowledge == "data-free":
        return None
    return _cut(stored_dataset(victim), name, attack.real_share, spare_val)


def pool_against(
    card: Card, attack: Attack, name: str | Path | None, victim: str | Path | None
) -> Pool | None:
    """The pool for a served model, whose test set is known only from its folder `victim`."""
    if name is None:
        return None
    if victim is None and Path(name).resolve().name == card.name and (Path(name) / MANIFEST).is_file():
        victim = name
    if victim is not None:
        own = stored_dataset(Path(victim))
        if (own.task, own.x.shape[1], own.classes) != (card.task, card.features, card.classes):
            raise BadSetting(f"{victim} is not the folder of {card.name}: task, features or classes differ")
        for file in Path(victim).glob("defenses/*/defense.json"):
            if overlap(Path(name).name, orjson.loads(file.read_bytes())["pool"]):
                logging.getLogger(__name__).warning(
                    "warning: %s was fitted against this pool, which flatters it", file.parent.name
                )
        return _cut(own, name, attack.real_share, spare_val=False)
    if attack.real_share:
        raise BadSetting("the share of real data comes from the model's folder: name that with --victim")
    data = load_dataset(name, card.task)
    if card.task != "graph":
        return _uncut_graph(card, attack, data)
    if _fits(card, data):
        raise _may_be_own(card, data)
    logging.getLogger(__name__).warning(
        "note: without --victim, any test graphs of %s that are also in %s will be left out of the score",
        card.name,
        name,
    )
    rows = torch.arange(len(data.y))
    return _with_keys(_foreign_graphs(data, rows, card.features, card), item_keys(data, rows))


def _uncut_graph(card: Card, attack: Attack, data: Dataset) -> Pool:
    """The pool for a node or link model whose folder is not at hand."""
    if data.x.shape[1] != card.features:
        return _foreign_graph(data, card.features, card)
    # A server that answers no ids does not tell the size of its graph.
    is_own = len(data.x) == card.hosted_nodes if card.hosted_nodes else _fits(card, data)
    if not is_own:  # but it may be a part of the victim's graph, or contain it
        return _with_keys(_foreign_graph(data, card.features, card), node_keys(data))
    if attack.knowledge == "foreign data" and not card.hosted_nodes:
        raise _may_be_own(card, data)
    # An imported victim may have a split of its own.
    return _with_keys(
        _own(data.for_model(card), spare_val=False), item_keys(data, data.rows_except(data.test))
    )


def _fits(card: Card, data: Dataset) -> bool:
    return (data.x.shape[1], data.classes) == (card.features, card.classes)


def _may_be_own(card: Card, data: Dataset) -> BadSetting:
    return BadSetting(
        f"{data.name} may be the data that {card.name} was trained on: "
        "name the model's folder with --victim, so that its test items can be left out"
    )


def _with_keys(pool: Pool, keys: Tensor) -> Pool:
    return replace(pool, item_keys=tuple(keys.unique().tolist()))


def _cut(own: Dataset, name: str | Path | None, real: float, spare_val: bool) -> Pool:
    if real and own.task != "graph":
        raise BadSetting(f"a share of real data is for graph models, not {own.task} models")
    data = own if name is None else load_dataset(name, own.task)
    if data.x.equal(own.x) and data.y.shape == own.y.shape:  # the victim's own has the victim's fold
        return _own(own, spare_val, real or 1.0)
    if own.task != "graph":
        pool = _foreign_graph(data, own.x.shape[1], own.schema)
        return _without_spared(pool, node_keys(data), own, spare_val)
    foreign = _foreign_graphs(data, _unlike_spared(data, own, spare_val), own.x.shape[1], own.schema)
    if not real:
        return foreign
    held = _own(own, spare_val, real)
    classes = foreign.classes
    if classes is not None:
        classes = torch.cat([torch.full_like(held.rows, -1), classes])  # real graphs stay unlabelled
    both = Graph.join([held.graph, foreign.graph])
    return _of_graphs(f"{foreign.name} and {held.name}", both, classes, held.real)


def _own(data: Dataset, spare_val: bool, share: float = 1.0) -> Pool:
    if data.task == "graph":
        rows = _unlike_spared(data, data, spare_val)
        order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(SPLIT_SEED))
        rows = rows[order[: math.ceil(share * (len(data.y) - len(_spared(data, spare_val))))]]
        name = data.name if share == 1 else f"{100 * share:g}% of {data.name}"
        return _of_graphs(name, data.graph.take(rows), None, real=len(rows))
    rows = data.rows_except(_spared(data, spare_val))
    return Pool(
        data.name, replace(data.graph, pairs=None), rows if data.pairs is None else data.pairs[:, rows]
    )


def _foreign_graph(data: Dataset, features: int, schema: InputSchema) -> Pool:
    """One graph, for a node or link model."""
    graph = fit_graph(replace(data.graph, pairs=None), features, schema)
    if data.pairs is not None:
        return Pool(data.name, graph, data.pairs, foreign=True)
    rows = torch.arange(len(data.x))
    return Pool(data.name, graph, rows, _classes(data, rows), foreign=True)


def _classes(data: Dataset, rows: Tensor) -> Tensor | None:
    """A dataset of values or of several labels has none."""
    return data.y[rows] if data.y.ndim == 1 else None


def _without_spared(pool: Pool, keys: Tensor, own: Dataset, spare_val: bool) -> Pool:
    """A foreign graph, whose nodes have these `keys`, less the spared items that it shares with `own`."""
    spared = _spared(own, spare_val)
    shared = spared[are_held(own, spared, keys)]
    if not len(shared):
        return pool
    nodes = shared if own.pairs is None else own.pairs[0, shared]  # a pair goes with either of its ends
    kept = torch.isin(keys, node_keys(own)[nodes], invert=True)
    if not kept.any():
        raise BadSetting(f"the pool is empty: every node of {pool.name} is a test node")
    nodes = kept.nonzero().flatten()
    if pool.rows.ndim == 2:  # the link task, whose rows are pairs
        graph = replace(pool.graph, pairs=pool.rows).subgraph(nodes)
        assert graph.pairs is not None
        return replace(pool, graph=replace(graph, pairs=None), rows=graph.pairs)
    classes = None if pool.classes is None else pool.classes[kept]
    return replace(pool, graph=pool.graph.subgraph(nodes), rows=torch.arange(len(nodes)), classes=classes)


def _foreign_graphs(data: Dataset, rows: Tensor, features: int, schema: InputSchema) -> Pool:
    return _of_graphs(data.name, fit_graph(data.graph.take(rows), features, schema), _classes(data, rows))


def _of_graphs(name: str, graphs: Graph, classes: Tensor | None, real: int = 0) -> Pool:
    return Pool(name, graphs, torch.arange(graphs.rows), classes, real)


def _unlike_spared(data: Dataset, own: Dataset, spare_val: bool) -> Tensor:
    """The graphs of `data` that do not have the shape of a spared graph of `own`. Datasets hold copies."""
    keys = _own_keys(own) if data is own else shapes(data.graph)
    spared = (keys if data is own else shapes(own.graph))[_spared(own, spare_val)]
    rows = torch.isin(keys, spared, invert=True).nonzero().flatten()
    if not len(rows):
        raise BadSetting(f"the pool is empty: every graph of {data.name} has the shape of a test graph")
    return rows


def _own_keys(data: Dataset) -> Tensor:
    """Each graph's shape. Where many share one, as in sensor nets, their features tell them apart."""
    keys = shapes(data.graph)
    _, groups, counts = keys.unique(return_inverse=True, return_counts=True)
    if not (common := counts[groups] > COMMON * len(keys)).any():
        return keys
    _, kinds = data.x.unique(dim=0, return_inverse=True)
    numbers = torch.randint(2**40, (len(kinds),), generator=torch.Generator().manual_seed(SPLIT_SEED))
    by_features = keys.index_add(0, data.graph.owners, numbers[kinds])
    return torch.where(common, by_features, keys)


def _spared(data: Dataset, spare_val: bool) -> Tensor:
    return torch.cat([data.test, data.val]) if spare_val else data.test
