"""The data that an attack holds."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gmlaas_shared.card import Card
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

    def is_real(self, card: Card) -> bool:
        """Whether all of it is the victim's own data."""
        if card.task == "graph":
            return self.real == len(self.rows) and self.x.shape[1] == card.features
        # A server that takes no ids hosts 0 nodes.
        return not self.foreign and self.x.shape[1] == card.features and card.hosted_nodes in (0, len(self.x))
