"""Probes, which are graphs of four nodes, and the record of what the victim said about them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from gmlaas_attacker.oracle import Oracle
from gmlaas_attacker.queries.targets import ask_probs
from gmlaas_shared.graphs.tensors import query_of

# A probe costs this many queries: one per node or, for a link model, one per pair (i, i + 1) around it.
# One fixed size lets the surrogate use dense products, several times faster than message passing.
NODES = 4


@dataclass(frozen=True)
class Probes:
    x: Tensor  # [probes, NODES, features]
    adjacency: Tensor  # [probes, NODES, NODES], 1 where the row's node hears from the column's
    scale: Tensor  # [probes, 1, 1], the standard deviation of the features

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, index: Tensor) -> Self:
        """The probes with these numbers, or under this mask."""
        index = index.nonzero().flatten() if index.dtype == torch.bool else index
        return type(self)(*(part.index_select(0, index) for part in vars(self).values()))

    @classmethod
    def join(cls, groups: Sequence[Self]) -> Self:
        parts = zip(*(vars(group).values() for group in groups), strict=True)
        return cls(*(torch.cat(part) for part in parts))


@dataclass(frozen=True)
class AnsweredProbes(Probes):
    answers: Tensor  # [probes, NODES, classes]: probabilities, or one-hot labels; zero if not asked

    @property
    def labels(self) -> Tensor:
        return self.answers.argmax(-1)

    @property
    def asked(self) -> Tensor:
        return self.answers.any(-1)

    @property
    def answered(self) -> Tensor:
        """The probes with any answer. Only a server that shuts the attack out leaves others."""
        return self.asked.any(1)


def ask(oracle: Oracle, probes: Probes, rows: int, use_probs: bool) -> AnsweredProbes:
    """Pay for the first `rows` rows. A probe that is cut short must have no edges between its nodes."""
    x = probes.x.flatten(0, 1)
    probe, target, source = probes.adjacency.nonzero().T
    edges = torch.stack([source, target]) + probe * NODES
    if oracle.card.task == "link":
        ids = torch.arange(len(x)).view(-1, NODES)
        pairs = torch.stack([ids, ids.roll(-1, 1)]).flatten(1)[:, :rows]
        query = query_of(x=x, edge_index=edges, pairs=pairs)
    else:
        query = query_of(x=x[:rows], edge_index=edges[:, edges[1] < rows])
    answers = torch.zeros(len(x), oracle.card.classes)
    answers[:rows] = ask_probs(oracle, query, use_probs)
    return AnsweredProbes(probes.x, probes.adjacency, probes.scale, answers.unflatten(0, (-1, NODES)))


def loops(count: int) -> Tensor:
    """Nodes that hear only from themselves.

    To a network with separate weights for neighbours, such a node looks like one whose neighbours
    resemble it, as real ones mostly do. A node with no edges would leave those weights unused.
    """
    return torch.eye(NODES).repeat(count, 1, 1)


def small_graphs(count: int) -> Tensor:
    """Random graphs, half of them directed, whose uneven degrees tell the families apart."""
    edges = (torch.rand(count, NODES, NODES) < 0.4) & ~torch.eye(NODES, dtype=torch.bool)
    undirected = edges.triu() | edges.triu().mT
    return torch.where(torch.rand(count, 1, 1) < 0.5, edges, undirected).float()
