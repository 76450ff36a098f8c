"""A graph in tensors, as networks take it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from gmlaas_shared.graphs.base import BaseGraph
from gmlaas_shared.graphs.groups import Ints
from gmlaas_shared.query import Query


@dataclass(frozen=True)
class Graph(BaseGraph[Tensor]):
    """It always has `x` and `edge_index`. Gradients flow through every operation to `x`."""

    x: Tensor
    edge_index: Tensor

    @classmethod
    def of(cls, query: Query, device: torch.device | str = "cpu") -> Self:
        return cls(**inputs_of(query, device))

    def query(self) -> Query:
        return query_of(**self.arrays())

    def logits(self, model: Callable[..., Tensor]) -> Tensor:
        return model(**self.arrays())

    def to(self, device: torch.device | str) -> Self:
        return type(self)(**{name: tensor.to(device) for name, tensor in self.arrays().items()})

    @property
    def owners(self) -> Tensor:
        """The graph of each node: `batch`, or all zeros for a single graph."""
        return self.edge_index.new_zeros(len(self.x)) if self.batch is None else self.batch

    @cached_property
    def sizes(self) -> Tensor:
        """The number of nodes in each graph."""
        return self.owners.bincount()

    @staticmethod
    def _concatenate(arrays: list[Tensor], dimension: int) -> Tensor:
        return torch.cat(arrays, dimension)

    def _gather(self, array: Tensor, positions: Ints) -> Tensor:
        return array.index_select(0, self._from_numpy(positions))  # several times as fast as indexing

    def _to_numpy(self, ids: Tensor | Ints) -> Ints:
        return ids.cpu().numpy() if isinstance(ids, Tensor) else ids

    def _from_numpy(self, ids: Ints) -> Tensor:
        return torch.from_numpy(ids).to(self.x.device)


def query_of(**inputs: Tensor) -> Query:
    return Query(**{name: tensor.detach().cpu().contiguous().numpy() for name, tensor in inputs.items()})


def inputs_of(query: Query, device: torch.device | str = "cpu") -> dict[str, Tensor]:
    """A query as the keyword arguments of a network."""
    arrays = {**query.arrays(), "edge_index": query.edges}
    return {name: torch.from_numpy(array).to(device) for name, array in arrays.items()}
