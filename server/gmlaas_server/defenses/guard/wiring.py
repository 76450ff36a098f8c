"""Whether the kinds of a graph's nodes fit together, or were only dealt out in the right proportions."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import gammaln

from gmlaas_server.defense_parts.structure import Structure
from gmlaas_server.defenses.guard.parts import Array, Part
from gmlaas_server.defenses.guard.prints import mixed
from gmlaas_shared.query import Ints

DEGREES = 8  # the last stands for every higher one
STAR_BITS = 16


@dataclass(frozen=True)
class Wiring(Part):
    """Two log-likelihood ratios, of real graphs against kinds that depend on a node's degree alone.

    One is of an edge: the kinds at its ends, given their degrees. The other is of a star: a node's kind and
    how many neighbours of each kind it has. A pattern that neither side expects scores 0.
    """

    roles: Array  # [kinds * DEGREES], the log count of nodes of a kind and a degree
    ends: Array  # [kinds], the log share of edges that end in a kind
    edges: Array  # the ratio, by the roles of both ends
    stars: Array  # log(count + 1), by hash

    @classmethod
    def fit(cls, structure: Structure, kind: Ints, kinds: int) -> Self:
        role, (source, target), size = _role(structure, kind), structure.edges, kinds * DEGREES
        roles = np.bincount(role, minlength=size).reshape(kinds, DEGREES) + 1e-3
        edges = np.bincount(role[source] * size + role[target], minlength=size**2).reshape(size, size)
        by_degrees = edges.reshape(kinds, DEGREES, kinds, DEGREES).sum((0, 2))
        given_degree = roles / roles.sum(0)
        expected = np.einsum("ad,be,de->adbe", given_degree, given_degree, by_degrees).reshape(size, size)
        ends = np.bincount(kind[target], minlength=kinds) + 0.5
        return cls(
            roles=np.log(roles).ravel(),
            ends=np.log(ends / ends.sum()),
            edges=np.log((edges + 2) / (expected + 2)).astype(np.float32),
            stars=np.log1p(np.bincount(_star(structure, kind), minlength=2**STAR_BITS), dtype=np.float32),
        )

    def misfit(self, structure: Structure, kind: Ints) -> Array:
        """Per graph."""
        role, (source, target), nodes = _role(structure, kind), structure.edges, len(kind)
        # A star's expected count is multinomial. The k-th neighbour of one kind divides it by k.
        codes = np.sort(source * len(self.ends) + kind[target])
        repeats = np.arange(1, len(codes) + 1) - codes.searchsorted(codes)
        chances = np.bincount(source, self.ends[kind[target]] - np.log(repeats), nodes)
        expected = self.roles[role] + gammaln(structure.degrees + 1) + chances
        stars = self.stars[_star(structure, kind)] - np.log1p(np.exp(expected))
        fit = stars + np.bincount(source, self.edges[role[source], role[target]], nodes) / 2
        return np.asarray(-np.bincount(structure.groups, fit) / np.sqrt(structure.sizes))


def refined(colours: Array, edges: Ints) -> Array:
    """One round of Weisfeiler-Lehman, on colours of 32 bits. Their sums are exact, in any order."""
    return mixed(np.bincount(edges[0], colours[edges[1]], len(colours)) + colours * np.pi) >> 32


def _role(structure: Structure, kind: Ints) -> Ints:
    return np.asarray(kind * DEGREES + np.minimum(structure.degrees, DEGREES - 1))


def _star(structure: Structure, kind: Ints) -> Ints:
    return (refined(mixed(kind + np.e) >> 32, structure.edges) >> 32 - STAR_BITS).astype(np.int64)
