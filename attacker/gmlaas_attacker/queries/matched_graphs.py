"""Graphs made up to match a dataset's statistics."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gmlaas_attacker.queries.columns import mirrored
from gmlaas_attacker.queries.statistics import (
    LONGEST_CYCLE,
    QUANTILES,
    SHAPES,
    TRIAL_GRAPHS,
    Statistics,
    degrees_of,
    depth,
    similarity,
    spanning_trees,
    structure_groups,
)
from gmlaas_shared.card import Card
from gmlaas_shared.graphs.tensors import Graph
from gmlaas_shared.query import Ints

BISECTIONS = 5


class MatchedGraphs:
    """Draws from a fixed set of random structures, and gives each new features."""

    def __init__(self, known: Statistics, card: Card) -> None:
        self._known, self._range, self._whole = known, card.feature_range, card.task == "graph"
        chain = _bisect(lambda chain: depth(_wired(known, chain, TRIAL_GRAPHS)) < known.depth)
        self._shapes = _wired(known, chain, SHAPES)
        trial = self._shapes.take(torch.randint(self._shapes.rows, [TRIAL_GRAPHS]))
        self._inherited = _bisect(lambda share: similarity(self._filled(trial, share)) < known.similarity)

    def draw(self, count: int) -> Graph:
        return self._filled(self._shapes.take(torch.randint(self._shapes.rows, [count])), self._inherited)

    def draw_nodes(self, count: int) -> Graph:
        """Graphs with `count` nodes in all. The last may be cut short."""
        picks = torch.randint(self._shapes.rows, [count])
        needed = int((self._shapes.sizes[picks].cumsum(0) < count).sum()) + 1
        return self._filled(self._shapes.take(picks[:needed]).subgraph(torch.arange(count)), self._inherited)

    def _filled(self, shapes: Graph, inherited: float) -> Graph:
        known, nodes = self._known, len(shapes.x)
        frequencies = known.frequencies[degrees_of(shapes).clamp(max=len(known.frequencies) - 1)]
        counts, sums = known.totals[torch.randint(len(known.totals), [nodes])].T
        # A race of exponential clocks, whose first few to ring have about these frequencies.
        rates = -(-frequencies.clamp(max=0.999)).log1p() if known.totals[:, 0].max() > 1 else frequencies
        clocks = _clocks(shapes, frequencies.shape[1], inherited)
        winners = (clocks / rates.clamp(min=1e-30)).topk(int(counts.max()), largest=False).indices
        # A clock's low digits pick the value, so that is inherited with it.
        values = known.values[(clocks.gather(1, winners) * 2**17).long() % QUANTILES, winners]
        values *= torch.arange(winners.shape[1]) < counts[:, None]
        if self._range[0] >= 0:  # otherwise a sum says little about a row's scale
            values *= (sums / values.sum(1).clamp(min=1e-30))[:, None]
        x = torch.zeros_like(clocks).scatter_(1, winners, values).clamp_(*self._range)
        if not (known.apart.any() or known.edge_fields):
            return replace(shapes, x=x)
        node_groups, edge_groups = structure_groups(shapes, self._whole)
        x[:, known.apart] = known.columns.at(node_groups, (-clocks[:, known.apart]).exp())
        fields: dict[str, Any] = {}
        for name, marginals in known.edge_fields.items():
            drawn = marginals.at(edge_groups, torch.rand(shapes.edge_count, marginals.quantiles.shape[2]))
            fields[name] = drawn if name == "edge_attr" else drawn[:, 0]
        filled = replace(shapes, x=x, **fields)
        return mirrored(filled) if known.symmetric else filled


def _wired(known: Statistics, chain: float, count: int) -> Graph:
    random, cycles, shapes = np.random.default_rng(int(torch.randint(2**62, ()))), np.array(known.cycles), []
    for degrees in known.degrees[:count]:
        edges = torch.tensor(wire(degrees.numpy(), cycles, chain, random))
        shapes.append(Graph(torch.empty(len(degrees), 0), edges, batch=torch.zeros_like(degrees)))
    return Graph.join(shapes)


def wire(degrees: Ints, cycles: Ints, chain: float, random: np.random.Generator) -> Ints:
    """Edges in both directions: a random tree, then edges that close cycles of lengths drawn from `cycles`.

    With probability `chain`, the tree grows at its newest node that has room, which makes it longer.
    A node keeps a lower degree than it should have where no partner is left.
    """
    free, edges = degrees.copy(), []
    hops: NDArray[np.int32] = np.full((len(free),) * 2, len(free) + LONGEST_CYCLE, np.int32)
    np.fill_diagonal(hops, 0)

    def join(u: int, v: int) -> None:
        edges.extend([(u, v), (v, u)])
        free[[u, v]] -= 1

    # Leaves come last, so that the tree has room to grow until then.
    order = np.argsort((degrees <= 1) + random.random(len(free)))
    for placed, node in enumerate(order):
        room = free[order[:placed]].cumsum()
        if free[node] and placed and room[-1]:
            at_newest = degrees[node] > 1 and random.random() < chain
            stub = room[-1] - 1 if at_newest else random.integers(room[-1])
            parent = order[np.searchsorted(room, stub, side="right")]
            join(node, parent)
            hops[node, order[:placed]] = hops[order[:placed], node] = hops[parent, order[:placed]] + 1
    for node in np.argsort(-free, kind="stable"):
        while free[node] and len(partners := np.flatnonzero((free > 0) & (hops[node] > 1))):
            miss = np.abs(hops[node, partners] + 1 - cycles[random.integers(len(cycles))])
            partner = partners[(miss + random.random(len(partners))).argmin()]
            join(node, partner)
            through = hops[node, :, None] + 1 + hops[partner]
            hops = np.minimum(hops, np.minimum(through, through.T))
    return np.array(edges, np.int64).reshape(-1, 2).T


def _clocks(shapes: Graph, features: int, inherited: float) -> Tensor:
    """Exponential noise. Down a spanning tree, a node inherits a share of it, so neighbours are alike."""
    clocks = -torch.rand(len(shapes.x), features).clamp_(min=1e-30).log_()
    hops, parents = spanning_trees(shapes)
    for level in np.unique(hops[parents >= 0]):
        nodes = np.flatnonzero(hops == level)
        inherits = torch.rand(len(nodes), features) < inherited
        own, above = torch.from_numpy(nodes), torch.as_tensor(parents[nodes])
        clocks[own] = clocks[above].where(inherits, clocks[own])
    return clocks


def _bisect(too_low: Callable[[float], bool]) -> float:
    """Between 0 and 1."""
    value = 0.5
    for step in range(2, 2 + BISECTIONS):
        value += 2**-step if too_low(value) else -(2**-step)
    return value
