"""A contest on the answers about forgeries that have a pool's statistics."""

from collections.abc import Iterator

from gmlaas_attacker.oracle import Oracle
from gmlaas_attacker.queries.columns import coded
from gmlaas_attacker.queries.matched_graphs import MatchedGraphs
from gmlaas_attacker.queries.pieces import with_some_rows
from gmlaas_attacker.queries.pool import Pool
from gmlaas_attacker.queries.statistics import Statistics
from gmlaas_attacker.surrogates.contest import Contest, in_rounds
from gmlaas_shared.backbones import Network
from gmlaas_shared.graphs.tensors import Graph

NEIGHBOURHOOD = 16  # nodes at most. Lone nodes would teach nothing about edges.
DENSE = 0.9  # a column that is zero more seldom is a measurement, which a row's sum should not rescale


def learn_forgeries(oracle: Oracle, budget: int, pool: Pool, nodes: int = 1) -> Iterator[Network]:
    """The best network after each round. `nodes` allows larger neighbourhoods, for a node model."""
    card, limits = oracle.card, oracle.card.limits
    nodes = min(max(nodes, NEIGHBOURHOOD), limits.max_nodes if limits.targets else limits.max_rows)
    apart = coded(card.categories, card.features) | ((pool.x != 0).float().mean(0) > DENSE)
    matched = MatchedGraphs(Statistics.of(pool, nodes, apart), card)

    def draw(count: int, contest: Contest) -> Graph:
        graphs = matched.draw(count)
        return graphs if card.task == "graph" else with_some_rows(graphs, count, card)

    return in_rounds(oracle, budget, draw, pool.graph)
