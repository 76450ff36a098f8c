"""Attack-2 and Attack-3 of Wu et al. 2022, as C.4.2 of the reprogramming paper adapts them to graphs."""

from collections.abc import Iterator
from dataclasses import replace

from gmlaas_attacker.attacks import Attack, Pool, Step
from gmlaas_attacker.oracle import Oracle
from gmlaas_attacker.queries.edits import GraphSampler, parts
from gmlaas_attacker.queries.random_graphs import random_features
from gmlaas_attacker.surrogates.refitter import RefitSettings, Refitter
from gmlaas_shared.card import Card
from gmlaas_shared.graphs.tensors import Graph


class Wu(RefitSettings, Attack, frozen=True):
    """Goes round the victim's non-test graphs, and asks about a new `view` of each every time."""

    knowledge = "real data"
    tasks = ("graph",)

    def view(self, graphs: Graph, card: Card) -> Graph:
        raise NotImplementedError

    def run(self, oracle: Oracle, budget: int, pool: Pool | None) -> Iterator[Step]:
        assert pool is not None
        refitter, sampler = Refitter(oracle, self), GraphSampler(pool.graph, lambda graphs: graphs)
        models = refitter.in_rounds(lambda count: self.view(sampler.draw(count), oracle.card), budget)
        return map(Step, models)


class Attack2(Wu, frozen=True):
    """Real structure, with the node attributes removed.

    Wu's attacker asks by node id and trains on identity features. A graph must be sent with features, and
    the paper does not say which, so they are drawn at random from the card alone.
    """

    summary = "asks about real graphs with made-up features"

    def view(self, graphs: Graph, card: Card) -> Graph:
        return replace(graphs, x=random_features(graphs.edge_index, graphs.owners, card))


class Attack3(Wu, frozen=True):
    """Shadow graphs: a connected 40% to 80% of a real graph, with its attributes.

    Wu's attacker knows its shadow graph's labels and asks nothing. Here the victim labels it, since in the
    reprogramming paper defenses of the answers change the result. That paper gives no size for a subgraph.
    """

    summary = "asks about connected parts of real graphs"

    def view(self, graphs: Graph, card: Card) -> Graph:
        return parts(graphs, least=0.4, most=0.8)
