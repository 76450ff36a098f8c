"""The makers of queries that attacks share."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from gmlaas.trials.hosting import local_transport
from gmlaas.trials.pools import pool_for
from gmlaas_attacker.attacks.active import Active
from gmlaas_attacker.queries.matched_graphs import MatchedGraphs, wire
from gmlaas_attacker.queries.rounds import round_numbers, rounds
from gmlaas_attacker.queries.statistics import Statistics, cycle_length, similarity


@pytest.fixture(scope="module")
def pool(victim):
    return pool_for(victim, Active())


def test_rounds_end_at_round_numbers_and_spend_the_budget():
    assert rounds(7) == [7]
    assert rounds(50) == [20, 10, 20]
    assert rounds(55) == [20, 10, 20, 5]
    assert rounds(55, round_numbers(20, 50, 100), stretch=1.5) == [20, 35]


def test_forgeries_have_the_marginals_and_similarity_but_no_real_row(victim, pool):
    torch.manual_seed(0)
    with local_transport(victim) as transport:
        forged = MatchedGraphs(known := Statistics.of(pool, 8), transport.card).draw_nodes(3001)
    assert len(forged.x) == 3001 and pool.x.min() <= forged.x.min() < forged.x.max() <= pool.x.max()
    assert (forged.x.mean(0) - pool.x.mean(0)).abs().mean() < 0.1 * pool.x.mean()
    assert similarity(forged) == pytest.approx(known.similarity, abs=0.03)
    assert torch.cdist(forged.x, pool.x).min() > 0.1 * pool.x.norm(dim=1).mean()


def test_statistics_hold_nothing_about_which_features_go_together(pool):
    shuffled = replace(
        pool, graph=replace(pool.graph, x=pool.x.gather(0, torch.rand_like(pool.x).argsort(0)))
    )
    real, other = Statistics.of(pool, 1), Statistics.of(shuffled, 1)
    assert real.values.equal(other.values) and real.frequencies.allclose(other.frequencies)


@pytest.mark.parametrize("length", [3, 5])
def test_wiring_follows_the_degrees_and_the_cycle_length(length):
    degrees = np.array([4] * 100 + [1] * 10)
    edges = wire(degrees, np.array([length]), 0.0, np.random.default_rng(0))
    assert 0 <= (degrees - np.bincount(edges[0])).sum() <= 4 and len({*map(tuple, edges.T)}) == edges.shape[1]
    assert np.median([cycle_length(edges, 110, edge) for edge in range(0, edges.shape[1], 4)]) == length
