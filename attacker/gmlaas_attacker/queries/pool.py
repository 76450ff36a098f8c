"""The data that an attack holds."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gmlaas_shared.card import Card
from gmlaas_shared.errors import Unsupported
from gmlaas_shared.graphs.tensors import Graph


@dataclass(frozen=True)
class Pool:
    """An unlabelled graph in the attacker's hands, and the items that it may ask about: never test items."""

    name: str
    graph: Graph  # for the graph task, all its graphs
    rows: Tensor  # node ids or graph numbers [items], or for the link task pairs of nodes [2, items]
    classes: Tensor | None = None  # a foreign pool's own label for each node or graph
    real: int = 0  # for the graph task, the graphs below this number are from the victim's dataset
    foreign: bool = False  # for the other tasks, known to be another graph, even if it has the same size
    # Without the victim's folder its test items are unknown, so scoring has to leave these out.
    item_keys: tuple[int, ...] = ()

    @property
    def x(self) -> Tensor:
        return self.graph.x

    @property
    def edge_index(self) -> Tensor:
        return self.graph.edge_index

    def sample(self, count: int | None = None) -> Tensor:
        """Of `rows`, `count` at most, in a random order."""
        return self.rows[..., torch.randperm(self.rows.shape[-1])[:count]]

    def with_rows(self, items: Tensor) -> Graph:
        """These graphs, or the whole graph with these nodes or pairs as its rows."""
        if self.graph.batch is not None:
            return self.graph.take(items)
        return replace(self.graph, targets=items) if items.dim() == 1 else replace(self.graph, pairs=items)

    def for_model(self, card: Card) -> "Pool":
        """With the edge fields that the model takes, and no others."""
        own = self.graph.edge_fields()
        for name in card.edge_inputs:
            if name not in own:
                raise Unsupported(f"{card.name} takes {name}, which the pool {self.name} does not have")
        unread = dict.fromkeys(own.keys() - card.edge_inputs)
        return replace(self, graph=replace(self.graph, **unread))  # type: ignore[arg-type]

    def is_real(self, card: Card) -> bool:
        """Whether all of it is the victim's own data."""
        if card.task == "graph":
            return self.real == len(self.rows) and self.x.shape[1] == card.features
        # A server that takes no ids hosts 0 nodes.
        return not self.foreign and self.x.shape[1] == card.features and card.hosted_nodes in (0, len(self.x))
