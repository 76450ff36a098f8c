"""The attacks on whole graphs: KnockoffNets, its informed forms, Wu's, and `boundary` and `active` there."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.sparse.csgraph import connected_components
from torch_geometric.utils import to_scipy_sparse_matrix

import gmlaas
from gmlaas import GmlaasError
from gmlaas.trials.hosting import local_transport
from gmlaas.trials.pools import pool_for
from gmlaas_attacker.attacks import Pool, build_attack
from gmlaas_attacker.attacks.active import Active
from gmlaas_attacker.attacks.knockoff.bandit import Bandit
from gmlaas_attacker.queries.random_graphs import random_graphs
from gmlaas_attacker.runs.runner import run_attack
from gmlaas_attacker.surrogates import contest
from gmlaas_shared.card import Card, Limits
from gmlaas_shared.graphs.tensors import Graph, inputs_of
from gmlaas_shared.query import Answer, check

LIMITS = Limits(max_rows=10**4, max_nodes=10**6, max_edges=10**7, max_body_bytes=10**9)
CARD = Card(
    name="m", task="graph", features=3, feature_range=(0, 1), classes=2, output="probs", limits=LIMITS
)
QUICK = {"effort": 0.01}


def shares(graphs):
    return torch.zeros(graphs.rows, 3).index_add(0, graphs.batch, graphs.x) / graphs.sizes[:, None]


def margin(graphs):
    """A victim simple enough to reason about: class 1 where label 1 is commoner than label 0."""
    return 8 * (shares(graphs)[:, 1] - shares(graphs)[:, 0])


class Rule:
    card = CARD

    def __init__(self, score=margin, soft=True):
        self.score, self.soft, self.heard = score, soft, []

    def ask(self, query):
        check(query, self.card)
        self.heard.append(Graph(**inputs_of(query)))
        probs = F.pad(self.score(self.heard[-1])[:, None], (1, 0)).softmax(1).numpy()
        return Answer(probs.argmax(1), probs if self.soft else None)

    def run(self, method, budget, pool=None, seed=0, **settings):
        torch.manual_seed(seed)
        *_, last = build_attack(method, settings).run(self, budget, pool)
        self.asked, self.model = Graph.join(self.heard), last.model
        assert self.asked.rows <= budget
        return self

    def agreement(self, graphs):
        return float((self.model(**graphs.arrays()).argmax(1) == (margin(graphs) > 0)).float().mean())


def draw(count, seed):
    torch.manual_seed(seed)
    return random_graphs(count, CARD)


def pool_of(graphs, classes=None, real=0):
    return Pool("p", graphs, torch.arange(graphs.rows), classes, real)


def items(graphs):
    singles = (graphs.take(row[None]) for row in torch.arange(graphs.rows))
    return [(one.x.numpy().tobytes(), one.edge_index.numpy().tobytes()) for one in singles]


@pytest.fixture(scope="module")
def low_digits(models):
    gmlaas.train("digits:0,1,2,3,4", out=models / "low", task="graph", epochs=10, device="cpu")
    return models / "low"


@pytest.mark.parametrize(("output", "strategy"), [("probs", "random"), ("labels", "adaptive")])
def test_knockoff_copies_a_model_from_the_other_classes(low_digits, tmp_path, output, strategy):
    pool = pool_for(low_digits, build_attack("knockoff", {}), "digits:5,6,7,8,9")
    with local_transport(low_digits, rate="off", output=output, device="cpu") as transport:
        settings = {"strategy": strategy, "effort": 0.5}
        run = run_attack(transport, method="knockoff", budget=500, out=tmp_path, settings=settings, pool=pool)
    scores = gmlaas.evaluate(tmp_path, low_digits)
    assert scores.fidelity > 0.65 > 2 * scores.majority_fidelity and run.server_queries == 500
    assert [score.queries for score in scores.checkpoints] == [20, 30, 50, 70, 100, 150, 200, 300, 500]
    assert gmlaas.load_model(tmp_path / "surrogate").spec.arch == "sage"


@pytest.mark.parametrize("method", ["knockoff", "knockoff-aware", "wu-2", "wu-3", "active", "boundary"])
def test_a_seed_fixes_the_surrogate_and_the_budget_is_spent(method):
    pool = None if method == "boundary" else pool_of(draw(40, 0), real=40)
    settings = {} if method in ("active", "boundary") else QUICK
    first, again, other = (Rule().run(method, 21, pool, seed, **settings) for seed in (1, 1, 2))
    assert first.asked.rows == 21
    weights = [run.model.head[0].weight for run in (first, again, other)]
    assert weights[0].equal(weights[1]) and not weights[0].equal(weights[2])


@pytest.mark.parametrize("strategy", ["random", "adaptive"])
def test_each_graph_is_asked_once_and_then_edited_copies(strategy):
    graphs = draw(60, 0)
    pool = pool_of(graphs, torch.arange(60) % 7)
    asked = items(Rule(soft=False).run("knockoff", 150, pool, strategy=strategy, **QUICK).asked)
    assert sorted(asked[:60]) == sorted(items(graphs))
    assert len(asked) == 150 and len(set(asked[60:]) - set(asked[:60])) > 75


def test_the_adaptive_strategy_favours_the_class_with_telling_answers():
    telling, blank = draw(400, 0), draw(400, 1)
    blank = replace(blank, x=torch.eye(3)[2].expand_as(blank.x))  # always answered with a tie
    pool = pool_of(Graph.join([telling, blank]), torch.arange(800) // 400)
    runs = [Rule().run("knockoff", 300, pool, strategy=way, **QUICK) for way in ("random", "adaptive")]
    random, adaptive = (float((shares(run.asked)[:, 2] < 1).float().mean()) for run in runs)
    assert adaptive > 0.65 > 0.58 > random


def test_rewards_that_never_vary_move_no_preference():
    bandit = Bandit(3)
    for arm in (0, 1, 2, 0):
        bandit.update(arm, torch.tensor([[1.0, 0.0]]), torch.zeros(1, 2))
    assert bandit.preferences.abs().max() < 1e-3


def test_shuffling_covers_the_numbering_that_the_pool_lacks():
    graphs = draw(100, 0)
    mostly_last = F.one_hot(torch.where(torch.rand(len(graphs.x)) < 0.9, 2, 0), 3).float()
    pool = pool_of(replace(graphs, x=mostly_last))
    plain, mixed = (Rule().run("knockoff", 100, pool, shuffle=n, **QUICK).asked for n in (0, 3))
    assert set(shares(plain).argmax(1).tolist()) == {2} and shares(mixed).argmax(1).bincount().min() > 20


def test_an_attacker_who_knows_the_defense_sheds_what_it_did_to_foreign_graphs():
    def defended(graphs):  # right on small graphs, like the real ones, and inverted on the rest
        return margin(graphs) * torch.where(graphs.sizes > 20, -1, 1)

    graphs = draw(900, 0)
    small, large = (graphs.take(mask.nonzero()[:, 0]) for mask in (graphs.sizes <= 20, graphs.sizes > 20))
    pool = pool_of(Graph.join([small.take(torch.arange(30)), large.take(torch.arange(100))]), real=30)
    plain, aware = (Rule(defended).run(method, 200, pool) for method in ("knockoff", "knockoff-aware"))
    assert int((aware.asked.sizes <= 20).sum()) == 100  # half of the queries go to the real graphs
    assert aware.agreement(large) > plain.agreement(large) + 0.3 and aware.agreement(small) > 0.8
    assert aware.model.state_dict().keys() == plain.model.state_dict().keys()


def test_attack_2_uses_real_structure_and_no_real_attributes():
    pool = pool_of(draw(30, 0), real=30)
    seen, blind = (
        Rule().run("wu-2", 30, p, **QUICK).asked
        for p in (pool, replace(pool, graph=replace(pool.graph, x=0 * pool.x)))
    )
    assert items(seen) == items(blind)
    assert sorted(edges for _, edges in items(seen)) == sorted(edges for _, edges in items(pool.graph))


def test_attack_3_asks_only_connected_parts_with_their_attributes():
    graphs = draw(30, 0)
    numbered = replace(graphs, x=torch.arange(len(graphs.x)).float()[:, None].expand(-1, 3))
    asked = Rule().run("wu-3", 60, pool_of(numbered, real=30), **QUICK).asked
    nodes = asked.x[:, 0].long()
    assert set(map(tuple, nodes[asked.edge_index].T.tolist())) < set(map(tuple, graphs.edge_index.T.tolist()))
    assert connected_components(to_scipy_sparse_matrix(asked.edge_index, num_nodes=len(nodes)))[0] == 60
    assert (asked.sizes[asked.batch] < graphs.sizes[graphs.batch[nodes]]).all()


@pytest.mark.parametrize("soft", [True, False])
def test_boundary_copies_a_graph_model_by_asking_near_its_ties(soft):
    sought = Rule(soft=soft).run("boundary", 100)
    assert sought.agreement(draw(300, 5)) > 0.85
    assert margin(sought.asked)[50:].abs().mean() < 0.75 * margin(draw(300, 5)).abs().mean()


def test_noise_asks_as_drawn(monkeypatch):
    monkeypatch.delattr(contest.Contest, "closest_ties")
    monkeypatch.setitem(contest.STEPS, "graph", 0.1)
    assert margin(Rule().run("noise", 400).asked)[50:].abs().mean() > 0.85 * margin(draw(300, 5)).abs().mean()


def test_active_asks_uncertain_graphs_and_none_twice():
    graphs = draw(400, 0)
    asked = Rule().run("active", 70, pool_of(graphs, real=400)).asked
    assert margin(asked)[20:].abs().mean() < 0.6 * margin(graphs).abs().mean()
    assert len(set(items(asked))) == 70


@pytest.mark.parametrize("limit", [{"max_nodes": 3}, {"max_edges": 40}, {"max_body_bytes": 4000}])
def test_random_graphs_fit_the_card(limit):
    limits = LIMITS.model_copy(update={"max_magnitude": 4.0} | limit)
    card = CARD.model_copy(update={"feature_range": (-9.0, 2.0), "limits": limits})
    torch.manual_seed(0)
    graphs = random_graphs(50, card)
    assert -4 <= graphs.x.min() < -3 and 1 < graphs.x.max() <= 2
    for row in torch.arange(50):
        query = graphs.take(row[None]).query()
        check(query, card)
        assert sum(map(np.size, query.arrays().values())) * 8 < limits.max_body_bytes


@pytest.mark.parametrize(("task", "floor"), [("node", 0.8), ("link", 0.65)])
def test_knockoff_asks_node_and_link_models_about_pieces_of_another_graph(
    victim, link_victim, tmp_path, task, floor
):
    target, own = victim if task == "node" else link_victim, pool_for(victim, Active())
    noisy = (own.x.flip(0) + 0.2 * torch.randn(own.x.shape, generator=torch.Generator().manual_seed(0)))[:-1]
    edges = len(own.x) - 1 - own.edge_index[:, (own.edge_index > 0).all(0)]
    pool = Pool("other", Graph(noisy, edges), torch.arange(len(noisy)))
    with local_transport(target, rate="off", output="probs", device="cpu") as transport:
        with pytest.raises(GmlaasError, match="needs another graph"):
            run_attack(transport, method="knockoff", budget=10, out=tmp_path, pool=pool_for(target, Active()))
        run = run_attack(transport, method="knockoff", budget=2005, out=tmp_path, pool=pool)
    assert run.server_queries == 2000 and gmlaas.evaluate(tmp_path, target).fidelity > floor


def test_real_data_attacks_refuse_a_foreign_pool():
    with pytest.raises(GmlaasError, match="is not the data that m was trained on"):
        build_attack("wu-3", {}).check("wu-3", CARD, pool_of(draw(5, 0)))
