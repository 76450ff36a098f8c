"""Another dataset as a model's input: the one rule for its features, and the items that it shares."""

from collections import Counter
from dataclasses import replace
from hashlib import blake2b

import torch
from torch import Tensor

from gmlaas_shared.card import InputSchema
from gmlaas_shared.datasets.dataset import Dataset
from gmlaas_shared.graphs.tensors import Graph

ROUNDS = 3
PRIME = 2**31 - 1  # small enough that a product of two hashes fits in int64


def fit_features(x: Tensor, features: int) -> Tensor:
    """`x` with `features` columns: column `j` goes to `j mod features`, and missing columns are zero.

    Columns that meet give their maximum, so one-hot rows stay one-hot and no value leaves its range.
    """
    columns = torch.arange(x.shape[1], device=x.device).remainder(features).expand_as(x)
    return x.new_zeros(len(x), features).scatter_reduce_(1, columns, x, "amax", include_self=False)


def fit_graph(graph: Graph, features: int, schema: InputSchema) -> Graph:
    """As a model with this spec or card takes it: with valid codes, and with its edge fields and no others.

    Where the graph lacks a field, its edges get features of 0, a weight of 1 or type 0.
    """
    own, edges = graph.edge_fields(), graph.edge_count
    fields: dict[str, Tensor | None] = dict.fromkeys(own)
    if schema.edge_features:
        attr = fit_features(own.get("edge_attr", graph.x.new_zeros(edges, 1)), schema.edge_features)
        fields["edge_attr"] = _fit_codes(attr, schema.edge_categories)
    if schema.edge_weights:
        fields["edge_weight"] = own.get("edge_weight", graph.x.new_ones(edges))
    if schema.edge_types:
        fields["edge_type"] = own.get("edge_type", graph.edge_index.new_zeros(edges)) % schema.edge_types
    x = _fit_codes(fit_features(graph.x, features), schema.categories)
    return replace(graph, x=x, **fields)  # type: ignore[arg-type]


def overlap(first: str | None, second: str | None) -> bool:
    """Whether two pools, each `NAME` or `NAME:0,1,2`, are the same dataset with a class in common."""
    if not (first and second):
        return False
    (name, _, classes), (other, _, others) = (each.lower().partition(":") for each in (first, second))
    disjoint = classes and others and set(classes.split(",")).isdisjoint(others.split(","))
    return name == other and not disjoint


def shapes(graphs: Graph) -> Tensor:
    """A Weisfeiler-Lehman hash of each graph, equal for graphs that differ only in node order or features.

    Features are left out because two datasets number the same atoms differently.
    """
    source, target = graphs.edge_index
    colours = torch.ones_like(graphs.owners)
    for _ in range(ROUNDS):
        colours = _mixed((7 * colours).index_add_(0, target, _mixed(colours)[source]))
    return colours.new_zeros(graphs.rows).index_add_(0, graphs.owners, colours)


def item_keys(data: Dataset, rows: Tensor) -> Tensor:
    """A number for each of these nodes, pairs or graphs, which is the same under any split of the data."""
    if data.task == "graph":
        return shapes(data.graph.take(rows))
    if data.pairs is None:
        return node_keys(data)[rows]
    return node_keys(data)[data.pairs[:, rows]].sum(0)


def node_keys(data: Dataset) -> Tensor:
    """A number for each node, from its features, so that it is known again in a part of the same graph.

    Nodes that share their features are told apart by their place in the whole graph.
    """
    keys = [_hash(row.tobytes()) for row in data.x.numpy()]
    counts = Counter(keys)
    for node, key in enumerate(keys):
        if counts[key] > 1:
            keys[node] = _hash(f"{node} of {len(keys)}".encode())
    return torch.tensor(keys)


def are_held(data: Dataset, rows: Tensor, keys: Tensor) -> Tensor:
    """Which of these items a pool with these keys could ask about. Two nodes are enough for their pair."""
    held = torch.isin(item_keys(data, rows), keys)
    if data.pairs is not None:
        held |= torch.isin(node_keys(data)[data.pairs[:, rows]], keys).all(0)
    return held


def _fit_codes(values: Tensor, categories: tuple[int, ...]) -> Tensor:
    """In each coded column, the nearest code."""
    if not categories:
        return values
    counts = values.new_tensor(categories)
    return torch.where(counts > 0, values.round().clamp(min=0).minimum(counts - 1), values)


def _hash(content: bytes) -> int:
    return int.from_bytes(blake2b(content, digest_size=7).digest())  # so that a sum of two fits in int64


def _mixed(values: Tensor) -> Tensor:
    values = (values % PRIME * 48271 + 11) % PRIME
    return (values ^ values >> 13) * values % PRIME
