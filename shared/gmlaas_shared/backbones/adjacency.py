"""Message passing as a sparse product, prepared once for all the layers of a pass."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor


class Adjacency:
    """`adjacency @ h` gives each node the weighted sum of the rows that its incoming edges come from.

    Edges count as listed: one way, and again when repeated. Gradients reach `h`, not the weights.
    """

    def __init__(self, source: Tensor, target: Tensor, nodes: int, weights: Tensor | None = None) -> None:
        self.source, self.target, self.nodes, self.weights = source, target, nodes, weights

    def __matmul__(self, h: Tensor) -> Tensor:
        if torch.is_inference_mode_enabled():  # on a small query, `apply` costs more than the product
            return self.multiply(h)
        product: Tensor = _Product.apply(h, self)
        return product

    @cached_property
    def degrees(self) -> Tensor:
        """Incoming edges per node."""
        return self.target.bincount(minlength=self.nodes)

    @cached_property
    def transposed(self) -> "Adjacency":
        return Adjacency(self.target, self.source, self.nodes, self.weights)

    def averaging(self) -> "Adjacency":
        """`D^-1 A`."""
        shares = mean_shares(self.target, self.nodes, self.weights)
        return Adjacency(self.source, self.target, self.nodes, shares)

    def normalised(self) -> "Adjacency":
        """`D^-1/2 A D^-1/2`. Out-degrees on the right keep its norm within 1 on directed graphs too."""
        incoming = self.degrees.index_select(0, self.target)
        outgoing = self.transposed.degrees.index_select(0, self.source)
        return Adjacency(self.source, self.target, self.nodes, (incoming * outgoing).rsqrt())

    def among(self, kept: Tensor) -> "Adjacency":
        """The unweighted subgraph on the nodes of this mask."""
        ids, inside = kept.cumsum(0) - 1, kept[self.source] & kept[self.target]
        return Adjacency(ids[self.source[inside]], ids[self.target[inside]], int(kept.sum()))

    def multiply(self, h: Tensor) -> Tensor:
        """The product, outside autograd. On a CPU, `embedding_bag` is 3 times as fast as a CSR tensor."""
        columns, starts, weights = self._rows
        weights = None if weights is None else weights.to(h.dtype)
        return weighted_sums(h.detach().contiguous(), columns, starts, weights)

    @cached_property
    def _rows(self) -> tuple[Tensor, Tensor, Tensor | None]:
        order = self.target.int().argsort(stable=True)
        weights = None if self.weights is None else self.weights.index_select(0, order)
        return self.source.index_select(0, order), self.degrees.cumsum(0) - self.degrees, weights


def mean_shares(target: Tensor, nodes: int, weights: Tensor | None) -> Tensor:
    """Each edge's share in the mean over its target's edges. A negative weight counts by its size."""
    if weights is None:
        return 1 / target.bincount().index_select(0, target)
    totals = weights.new_zeros(nodes).index_add_(0, target, weights.abs()).index_select(0, target)
    return weights / totals.where(totals > 0, 1.0)


def weighted_sums(h: Tensor, rows: Tensor, starts: Tensor, weights: Tensor | None) -> Tensor:
    """A sum of the listed rows of `h` from each start. This is `F.embedding_bag`, less its slow checks."""
    return torch.embedding_bag(h, rows, starts, False, 0, False, weights)[0]


class _Product(torch.autograd.Function):
    """Every derivative is another product. `embedding_bag`'s own is slow, and there is only the first."""

    @staticmethod
    def forward(h: Tensor, adjacency: Adjacency) -> Tensor:
        return adjacency.multiply(h)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.adjacency = inputs[1]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return ctx.adjacency.transposed @ gradients[0], None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Any:
        return ctx.adjacency @ tangents[0]
