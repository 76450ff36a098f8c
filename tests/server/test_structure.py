import numpy as np
import pytest
from scipy.sparse.csgraph import shortest_path

from gmlaas_server.defense_parts.structure import structure_of
from gmlaas_shared.query import Query


def described(adjacency, batch=None):
    return structure_of(
        Query(np.zeros((len(adjacency), 1), "f4"), np.array(adjacency.nonzero()), batch=batch)
    )


@pytest.mark.parametrize("seed", range(5))
def test_descriptors_match_dense_algebra(seed):
    random, upper = np.random.default_rng(seed), np.eye(12, k=1)
    for node in random.choice(10, 4, replace=False):  # a path with triangles on it
        upper[node, node + 2] = 1
    order = random.permutation(12)
    a = (upper + upper.T)[order][:, order]
    degrees = a.sum(1)
    spectrum = np.linalg.eigvalsh(a / np.sqrt(np.outer(degrees, degrees)))
    clustering = np.diag(a @ a @ a) / np.maximum(degrees * (degrees - 1), 1)
    *_, mean_clustering, diameter, second, third, largest = described(a).descriptors[0]
    np.testing.assert_allclose(
        [mean_clustering, np.expm1(diameter), second, third],
        [clustering.mean(), shortest_path(a).max(), (spectrum**2).mean(), (spectrum**3).mean()],
        atol=1e-5,
    )
    assert 0.9 < np.expm1(largest) / np.linalg.eigvalsh(a).max() <= 1


def test_a_graph_is_described_alike_alone_in_company_and_however_its_edges_are_listed():
    dense = np.triu(np.random.default_rng(0).random((20, 20)) < 0.6, 1)
    both = np.zeros((23, 23))
    both[3:, 3:] = dense | dense.T | np.eye(20, dtype=bool)
    together = described(both, batch=np.repeat([0, 1], [3, 20]))
    np.testing.assert_allclose(together.descriptors[1], described(dense).descriptors[0])
    assert np.isfinite(together.descriptors).all() and sorted(described(both).sizes) == [1, 1, 1, 20]
