"""What a round asks: how many queries, and which kinds of probe."""

import math
from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import Tensor

from gmlaas_attacker.attacks.boundary.probes import NODES, Probes, loops, small_graphs
from gmlaas_attacker.attacks.boundary.sampler import Sampler
from gmlaas_attacker.attacks.boundary.seeking import focus, live_directions, seek
from gmlaas_attacker.attacks.boundary.surrogate import Surrogate


class Kind(IntEnum):
    GRAPH = 0  # focused, with edges, between two classes: teaches aggregation and judges the families
    FOCUSED = 1  # focused and left where it falls: the surrogate is sure of most, so flips stand out
    PLAIN = 2  # as drawn: gives the estimate of agreement
    TIE = 3  # where all classes tie: the most that one label can tell


@dataclass(frozen=True)
class Round:
    probes: Probes
    kinds: Tensor

    def of(self, kind: Kind) -> Tensor:
        return (self.kinds == kind).nonzero().flatten()


def round_size(spent: int) -> int:
    """Rounds grow with the answers in hand, which keeps the total work linear. They stop at round numbers
    and ignore the budget, so the checkpoint there is what a run with that budget would end on."""
    size = NODES * (max(100, int(0.06 * spent)) // NODES)
    digit = 10 ** max(3, len(str(spent)) - 1)
    left: int = digit - spent % digit
    return left if left < 1.5 * size else size


def plan(rows: int, sampler: Sampler, surrogate: Surrogate, seeks: bool) -> Round:
    card, arch, count = surrogate.card, surrogate.head.family.arch, math.ceil(rows / NODES)
    shares = torch.tensor([0.15 if arch == "gat" else 0.04, 0.025, 0.02])
    kinds = torch.bucketize((torch.arange(count) + torch.rand(())) / count, shares.cumsum(0))
    wired = kinds == Kind.GRAPH
    if arch == "sage":  # its neighbours have their own weight on every feature, which only edges reveal
        wired |= torch.rand(count) < 0.5
    wired[-1] &= rows % NODES == 0
    wired &= card.limits.max_rows >= NODES
    noise = torch.randn(count, NODES, card.features)
    noise[kinds == Kind.TIE] = sampler.orthogonal(int((kinds == Kind.TIE).sum()))
    probes = sampler.draw(torch.where(wired.view(-1, 1, 1), small_graphs(count), loops(count)), noise)
    focused = (kinds <= Kind.FOCUSED)[:, None].repeat(1, NODES)
    basis = live_directions(surrogate, sampler)
    probes = focus(probes, focused, basis, sampler)
    if seeks:
        probes = seek(probes, torch.tensor([2, 1, 1, card.classes])[kinds], basis, surrogate, sampler)
    return Round(probes, kinds)
