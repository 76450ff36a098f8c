"""The shape of each graph in a query, at a cost near-linear in its edges."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components, dijkstra

from gmlaas_shared.query import Floats, Ints, Query

WEDGES = 2  # pairs of neighbours looked at per edge, which is all of them up to degree 5
DEGREE_BINS = 5  # the last holds every higher degree
DESCRIPTORS = 8 + DEGREE_BINS


@dataclass(frozen=True)
class Structure:
    """A query as a simple undirected graph. Its groups are its graphs, or else its connected components."""

    groups: Ints  # [nodes]
    sizes: Ints  # [groups]
    edges: Ints  # [2, edges], sorted, each in both directions
    degrees: Ints  # [nodes]
    clustering: Floats  # [nodes]
    descriptors: Floats  # [groups, DESCRIPTORS]


def structure_of(query: Query) -> Structure:
    """No group's figures depend on another's, so queries may be merged first.

    The descriptors are size, the degree distribution, clustering, diameter, and three figures of the
    spectrum: the second and third moments of the normalised adjacency's eigenvalues, and a Rayleigh quotient
    for the adjacency's largest.
    """
    assert query.x is not None
    nodes, (first, second) = len(query.x), query.edges
    both_ways = np.concatenate([first * nodes + second, second * nodes + first])
    codes = np.sort(both_ways[np.tile(first != second, 2)])
    codes = codes[np.diff(codes, prepend=-1) > 0]
    source = codes // nodes
    target = codes - source * nodes
    degrees = np.bincount(source, minlength=nodes)
    starts = np.concatenate([[0], degrees.cumsum()])
    adjacency = csr_array(
        (np.ones(len(codes)), target.astype(np.int32), starts.astype(np.int32)), (nodes, nodes)
    )
    components = connected_components(adjacency, connection="strong")[1].astype(np.int64)
    groups = components if query.batch is None else query.batch
    sizes = np.bincount(groups)

    # Each neighbour is paired with the next few round its node's list. Opposite ones meet twice.
    own, offsets = degrees[source], np.arange(1, WEDGES + 1)[:, None]
    places = np.arange(len(codes)) + offsets
    other = target.take(places - own * (places >= starts[source + 1]), mode="clip")
    wanted = target * nodes + other
    is_edge = codes.take(np.searchsorted(codes, wanted), mode="clip") == wanted
    closed = is_edge * (np.sign(own - 2 * offsets) + 1)
    looked = np.maximum(degrees * np.minimum(degrees - 1, 2 * WEDGES), 1)
    clustering = np.bincount(source, closed.sum(0), nodes) / looked
    cycles = np.bincount(source, (closed / degrees[other]).sum(0) / degrees[target], nodes) / looked

    def mean(values: np.ndarray, owners: Ints = groups) -> np.ndarray:
        return np.asarray(np.bincount(owners, values, len(sizes)) / sizes)

    logs, products = np.log1p(degrees), own * degrees[target]
    bins = groups * DEGREE_BINS + np.minimum(degrees, DEGREE_BINS - 1)
    shares = np.bincount(bins, minlength=len(sizes) * DEGREE_BINS)
    variance = np.maximum(mean(logs**2) - mean(logs) ** 2, 0)
    columns = [
        np.log(sizes),
        np.log1p(mean(degrees)),
        np.sqrt(variance),
        *(shares.reshape(-1, DEGREE_BINS).T / sizes),
        mean(clustering),
        np.log1p(_largest(_eccentric_distances(adjacency, components), groups, len(sizes))),
        mean(1 / products, groups[source]),
        mean(cycles * (degrees - 1)),
        np.log1p(mean(products, groups[source]) / np.maximum(mean(degrees**2), 1e-9)),
    ]
    descriptors = np.stack(columns, axis=1, dtype=np.float32)
    edges = np.stack([source, target])
    return Structure(groups, sizes, edges, degrees, clustering.astype(np.float32), descriptors)


def _eccentric_distances(adjacency: csr_array, components: Ints) -> np.ndarray:
    """Distances from a far node of each component. The largest is its diameter, or at least half."""
    distances = np.zeros(len(components))
    ends = np.bincount(components).cumsum() - 1
    for _ in range(2):
        farthest = np.lexsort((distances, components))[ends]
        distances = dijkstra(adjacency, indices=farthest, min_only=True)
    return distances


def _largest(values: np.ndarray, groups: Ints, count: int) -> np.ndarray:
    np.maximum.at(largest := np.zeros(count), groups, values)
    return largest
