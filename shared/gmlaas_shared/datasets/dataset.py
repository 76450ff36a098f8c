"""One shape for the data of node, link and graph tasks."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gmlaas_shared.card import InputSchema, Task
from gmlaas_shared.errors import BadData
from gmlaas_shared.graphs.tensors import Graph
from gmlaas_shared.outputs import DEFAULT_KIND, output_kind

# Splits never follow the training seed: a pool cut by dataset name must miss every victim's test set.
SPLIT_SEED = 0
UNLABELLED = -1
LABELLING = ("y", "train", "val", "test")  # the tensors of a dataset beside its graph
CODES = ("categories", "edge_categories")  # stored as tensors too, where it has them
SPARSE = 0.03  # the share of non-zero features up to which skipping the zeros pays


class Batch(NamedTuple):
    """Some labelled rows, and what a network needs to answer them."""

    graph: Graph
    rows: Tensor  # of the network's output
    labels: Tensor

    def logits(self, model: Callable[..., Tensor]) -> Tensor:
        return self.graph.logits(model)[self.rows]


@dataclass(frozen=True)
class Dataset:
    """A graph and its labelled rows: nodes, or `pairs`, or the graphs of `batch`."""

    name: str
    classes: int  # or for the other kinds, the number of outputs
    graph: Graph
    y: Tensor  # a class for each row, or UNLABELLED; for the other kinds [rows, outputs], NaN if missing
    train: Tensor  # the numbers of labelled rows, as are val and test
    val: Tensor
    test: Tensor
    # What a user's files call them. Without these, each is known by its number.
    class_names: tuple[str, ...] = ()
    ids: tuple[str, ...] = ()  # of the nodes, or for the graph task, of the graphs
    kind: str = DEFAULT_KIND  # of output
    categories: tuple[int, ...] = ()  # these two as in `InputSchema`
    edge_categories: tuple[int, ...] = ()

    @property
    def x(self) -> Tensor:
        return self.graph.x

    @property
    def edge_index(self) -> Tensor:
        return self.graph.edge_index

    @property
    def pairs(self) -> Tensor | None:
        return self.graph.pairs

    @property
    def batch(self) -> Tensor | None:
        return self.graph.batch

    @property
    def task(self) -> Task:
        return "link" if self.pairs is not None else "graph" if self.batch is not None else "node"

    @cached_property
    def feature_range(self) -> tuple[float, float]:
        return float(self.x.min()), float(self.x.max())

    @cached_property
    def schema(self) -> InputSchema:
        """All that its nodes and edges carry. A model of it may take less."""
        attr, types = self.graph.edge_attr, self.graph.edge_type
        return InputSchema(
            categories=self.categories,
            edge_features=0 if attr is None else attr.shape[1],
            edge_categories=self.edge_categories,
            edge_range=None if attr is None or not len(attr) else (float(attr.min()), float(attr.max())),
            edge_weights=self.graph.edge_weight is not None,
            edge_types=0 if types is None else 1 + int(types.max()) if len(types) else 1,
        )

    @property
    def labelled(self) -> Tensor:
        return is_labelled(self.y)

    @property
    def majority_rate(self) -> float:
        """The test agreement of the best constant answer, such as the commonest class."""
        return output_kind(self).baseline(self.y[self.test])

    def tensors(self) -> dict[str, Tensor]:
        codes = {name: torch.tensor(counts) for name in CODES if (counts := getattr(self, name))}
        return self.graph.arrays() | {name: getattr(self, name) for name in LABELLING} | codes

    def names(self) -> dict[str, tuple[str, ...]]:
        return {key: names for key, names in (("classes", self.class_names), ("ids", self.ids)) if names}

    def class_name(self, number: int) -> str:
        return self.class_names[number] if self.class_names else str(number)

    def summary(self) -> str:
        counts = {
            "graphs": len(self.y) * (self.task == "graph"),
            "nodes": len(self.x),
            "directed edges": self.edge_index.shape[1],
            "features": self.x.shape[1],
            "edge features": self.schema.edge_features,
            "edge weights": self.graph.edge_count * self.schema.edge_weights,
            "edge types": self.schema.edge_types,
            self.kind: self.classes,
            "unlabelled": int((~self.labelled).sum()),
        }
        sizes = ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)
        return f"{sizes}; {len(self.train):,} train, {len(self.val):,} val, {len(self.test):,} test"

    def require_splits(self) -> None:
        """A pool can do without labels. Training and scoring cannot."""
        if not self.classes:
            raise BadData(
                f"{self.name} has no labels: add a column called label, name yours in dataset.toml "
                '(label = "genre"), or use --task link'
            )
        if self.classes < output_kind(self).fewest_outputs:
            raise BadData(f"{self.name} has only one class: a classifier needs two or more")
        if empty := [part for part in ("train", "val", "test") if not len(getattr(self, part))]:
            raise BadData(f"{self.name} has too few labelled rows: its {empty[0]} split is empty")

    def with_fields(self, **fields: Any) -> "Dataset":
        """With these fields of its graph replaced."""
        return replace(self, graph=replace(self.graph, **fields))

    def for_model(self, schema: InputSchema) -> "Dataset":
        """With only the edge fields that this spec or card takes, and with its counts of codes."""
        own = self.graph.edge_fields()
        if lacking := [name for name in schema.edge_inputs if name not in own]:
            raise BadData(f"the model takes {lacking[0]}, but the edges of {self.name} have none")
        data = self.with_fields(**{name: None for name in own if name not in schema.edge_inputs})
        return replace(data, categories=schema.categories, edge_categories=schema.edge_categories)

    def rows_except(self, spared: Tensor) -> Tensor:
        return self.y.new_ones(len(self.y), dtype=torch.bool).index_fill(0, spared, False).nonzero().flatten()

    def sparse(self) -> "Dataset":
        """For a built-in network's many passes over one graph: six times as fast on bags of words."""
        if self.batch is not None or self.categories or not self.x.is_cpu:
            return self
        if self.x.count_nonzero() > SPARSE * self.x.numel():
            return self
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # torch calls CSR a beta
            return self.with_fields(x=self.x.to_sparse_csr())

    def select(self, rows: Tensor) -> Batch:
        """Nodes and pairs need the whole graph; graphs need only themselves."""
        if self.batch is None:
            return Batch(self.graph, rows, self.y[rows])
        return Batch(self.graph.take(rows), torch.arange(len(rows), device=rows.device), self.y[rows])

    def to(self, device: torch.device) -> "Dataset":
        moved = {name: getattr(self, name).to(device) for name in LABELLING}
        return replace(self, graph=self.graph.to(device), **moved)


def is_labelled(y: Tensor) -> Tensor:
    """Which rows have a label, or at least one of their several."""
    return y != UNLABELLED if y.ndim == 1 else ~y.isnan().all(1)


def random_split(rows: int, train: float, val: float) -> list[Tensor]:
    """Train, validation and test row numbers for the given shares. Of three rows, each gets one."""
    order = torch.randperm(rows, generator=torch.Generator().manual_seed(SPLIT_SEED))
    first = max(1, min(round(rows * train), rows - 2))
    second = max(first + 1, min(round(rows * (train + val)), rows - 1))
    return [part.sort().values for part in order.tensor_split([first, second])]


def distinct_edges(edges: Tensor, nodes: int, *, undirected: bool = True) -> Tensor:
    """Each edge once, and if `undirected` its reverse too, sorted by source and then target."""
    source, target = torch.cat([edges, edges.flip(0)], dim=1) if undirected else edges
    codes = source * nodes + target
    if bool((codes.diff() > 0).all()):
        return torch.stack([source, target])
    codes = torch.from_numpy(np.sort(codes.numpy())).unique_consecutive()  # several times as fast as torch
    return torch.stack([codes // nodes, codes % nodes])
