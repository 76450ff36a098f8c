"""The attack that holds real nodes."""

import pytest
import torch

from gmlaas.trials.pools import pool_for
from gmlaas_attacker.attacks import Pool
from gmlaas_attacker.attacks.active import Active, Embedding, central, most_telling
from gmlaas_shared.card import Card, Limits
from gmlaas_shared.graphs.tensors import Graph
from gmlaas_shared.models.folder import load_model
from gmlaas_shared.query import Answer


class Hosted:
    """An oracle for node ids that remembers which were asked."""

    def __init__(self, logits, features):
        self.labels, self.asked = logits.argmax(1).numpy(), []
        self.card = Card(
            name="hosted",
            task="node",
            features=features,
            feature_range=(0, 1),
            classes=logits.shape[1],
            output="labels",
            hosted_nodes=len(logits),
            limits=Limits(max_rows=1000, max_nodes=1000, max_edges=1000, max_body_bytes=10**6),
        )

    def ask(self, query):
        assert query.x is None
        self.asked += query.nodes.tolist()
        return Answer(self.labels[query.nodes])


@pytest.mark.parametrize("output", ["labels", "probs"])
def test_copies_the_victim_from_a_few_node_ids(victim, run_locally, output):
    run, scores, _ = run_locally(victim, "active", 80, pool=victim, output=output)
    assert run.server_queries == 80
    assert scores.fidelity > 0.92


def test_choosing_beats_asking_at_random(victim, run_locally):
    def fidelity(**settings):
        runs = (run_locally(victim, "active", 40, settings, pool=victim, seed=seed) for seed in range(2))
        return sum(scores.fidelity for _, scores, _ in runs) / 2

    assert fidelity() > fidelity(random=True) + 0.03


@pytest.mark.parametrize(("budget", "expected"), [(1, 1), (47, 47), (500, 60)])
def test_asks_only_pool_nodes_and_none_twice(victim, budget, expected):
    whole = pool_for(victim, Active())
    pool = Pool(whole.name, whole.graph, whole.rows[:60])
    oracle = Hosted(load_model(victim)(pool.x, pool.edge_index), pool.x.shape[1])
    list(Active().run(oracle, budget, pool))
    assert len(oracle.asked) == len(set(oracle.asked)) == expected
    assert set(oracle.asked) <= set(pool.rows.tolist())


def test_the_exported_network_reproduces_a_linear_gcn_on_a_directed_graph():
    torch.manual_seed(0)
    pool = Pool("random", Graph(torch.randn(50, 6), torch.randint(50, (2, 120))), torch.arange(50))
    embedding = Embedding(pool, rank=256)
    logits = embedding.network(torch.randn(50, 3))(pool.x, pool.edge_index).detach()
    again = embedding.network(logits)(pool.x, pool.edge_index)
    assert logits.abs().max() > 0.1
    torch.testing.assert_close(again, logits, atol=1e-3, rtol=0)


def test_centres_are_distinct_even_when_points_are_not():
    assert sorted(central(torch.ones(5, 3), 5).tolist()) == [0, 1, 2, 3, 4]


def test_a_batch_does_not_ask_the_same_thing_twice():
    nodes = 10 * torch.tensor([[1.0, 0, 0], [1, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1]])
    picks = most_telling(nodes, torch.full((5, 2), 0.5), torch.tensor([4]), torch.arange(4), 2)
    assert picks[0] < 3 and picks[1] == 3
