"""Random graphs with given degrees and cycle lengths."""

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra

from gmlaas_shared.query import Ints

LONGEST_CYCLE = 9


def cycle_length(edges: Ints, nodes: int, edge: int) -> int:
    """Of the shortest cycle through this edge, or 0 if there is no short one."""
    u, v = edges[:, edge]
    others = edges[:, ~np.isin(edges, (u, v)).all(0)]
    matrix = csr_array((np.ones(others.shape[1]), others), (nodes, nodes))
    hops = dijkstra(matrix, directed=False, indices=u, limit=LONGEST_CYCLE - 1)[v]
    return int(hops) + 1 if np.isfinite(hops) else 0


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
            stub = (
                room[-1] - 1 if degrees[node] > 1 and random.random() < chain else random.integers(room[-1])
            )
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
