"""What a round asks: how many queries, and which kinds of probe."""

import math
from collections.abc import Iterator
from enum import IntEnum

import torch
from torch import Tensor

from gmlaas_attacker.attacks.boundary.head_selection import HeadSelector
from gmlaas_attacker.attacks.boundary.sampler import Sampler
from gmlaas_attacker.attacks.boundary.seeking import Seeker
from gmlaas_attacker.queries.probes import NODES, Probes, loops, small_graphs
from gmlaas_attacker.surrogates.low_rank.model import LowRankSurrogate

SMALLEST_ROUND = 100
GROWTH = 0.06  # a round's size, as a share of the queries so far
CANDIDATES = 24  # drawn for each graph that is asked
# Real data may be far above the knee, so the probes that teach the head reach up by these factors.
LOUDEST, LOUDEST_GRAPH = 16.0, 6.0


class Kind(IntEnum):
    GRAPH = 0  # focused, with edges, where the families disagree: teaches aggregation and judges them
    SURE = 1  # focused and left where it falls: the surrogate gets most right, so flips stand out
    EDGE = 2  # focused, where two classes tie: teaches the head, once little else is unknown
    PLAIN = 3  # as drawn: gives the estimate of agreement
    TIE = 4  # where all classes tie: the most that one label can tell about the first layer


def round_ends(spent: int) -> Iterator[int]:
    """Rounds grow with the answers in hand, which keeps the total work linear, and stop at round numbers."""
    while True:
        size = NODES * (max(SMALLEST_ROUND, int(GROWTH * spent)) // NODES)
        digit = 10 ** max(3, len(str(spent)) - 1)
        left = digit - spent % digit
        spent += left if left < 1.5 * size else size
        yield spent


class Planner:
    def __init__(
        self, surrogate: LowRankSurrogate, sampler: Sampler, selector: HeadSelector, seeks: bool
    ) -> None:
        self.surrogate, self.sampler, self.selector, self.seeks = surrogate, sampler, selector, seeks
        self._anchors = 0.5 * torch.randn(surrogate.rank, sampler.features) / surrogate.rank**0.5

    def plan(self, rows: int) -> tuple[Probes, Tensor]:
        """Probes for `rows` queries, and the kind of each."""
        card, sampler, seeker = self.surrogate.card, self.sampler, Seeker(self.surrogate, self.sampler)
        kinds = self._kinds(rows)
        graphs, sure, edge, plain, ties = kinds.bincount(minlength=len(Kind)).tolist()
        candidates = seeker.focus(sampler.draw(small_graphs(CANDIDATES * graphs), loudest=LOUDEST_GRAPH))
        disputed = candidates[self.selector.dispute(candidates).topk(graphs).indices]
        focused = seeker.focus(sampler.draw(self._structure(sure + edge, rows), loudest=LOUDEST))
        unshaped = sampler.draw(self._structure(plain, rows))
        bulk = sampler.draw(self._structure(ties, rows), sampler.orthogonal(ties))
        if card.task == "link":
            bulk = seeker.anchor(bulk, self._anchors)
        probes = Probes.join([disputed, focused, unshaped, bulk])
        if self.seeks:
            probes = seeker.seek(probes, torch.tensor([1, 1, 2, 1, card.classes])[kinds])
        return probes, kinds

    def _kinds(self, rows: int) -> Tensor:
        """In order, and in shares that are right on average however small the round."""
        attends = self.surrogate.head.family.arch == "gat"
        graph = 0.12 if attends else 0.025 if self.selector.decided else 0.06
        edge = 0.4 * max(0, 1 - self.surrogate.unknown / 0.1)
        shares = torch.tensor([graph if self._may_wire(rows) else 0, 0.02, edge, 0.025])
        count = math.ceil(rows / NODES)
        return torch.bucketize((torch.arange(count) + torch.rand(())) / count, shares.cumsum(0), right=True)

    def _structure(self, count: int, rows: int) -> Tensor:
        if self.surrogate.head.family.arch != "sage" or not self._may_wire(rows):
            return loops(count)
        # Its neighbours have their own weight on every feature, which only edges reveal.
        return torch.where(torch.rand(count, 1, 1) < 0.5, small_graphs(count), loops(count))

    def _may_wire(self, rows: int) -> bool:
        """A graph cannot be cut short by the budget, or split between requests."""
        limits = self.surrogate.card.limits
        return rows % NODES == 0 and min(limits.max_rows, limits.max_nodes) >= NODES
