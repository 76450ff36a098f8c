"""TRIDENT and its baselines."""

import numpy as np
import pytest
import torch

from gmlaas import GmlaasError
from gmlaas_attacker.attacks import build_attack
from gmlaas_attacker.attacks.generative.adversarial_generator import SquaredErrorTrainer
from gmlaas_attacker.attacks.generative.trident import LightSurrogate, row_kl
from gmlaas_attacker.queries.generated import ANCHORS, Generated
from gmlaas_attacker.queries.generators import GraphGenerator
from gmlaas_attacker.surrogates import online
from gmlaas_attacker.surrogates.building import build_network
from gmlaas_shared.backbones import GRAPH_BACKBONES
from gmlaas_shared.card import Card, Limits
from gmlaas_shared.graphs.tensors import inputs_of
from gmlaas_shared.models.folder import read_info
from gmlaas_shared.query import Answer, check

LIMITS = Limits(max_rows=500, max_nodes=500, max_edges=10**6, max_body_bytes=10**8)
CARD = Card(
    name="m", task="node", features=8, feature_range=(0, 1), classes=3, output="labels", limits=LIMITS
)
LINK_CARD = CARD.model_copy(update={"task": "link", "classes": 2})
GRAPH_CARD = CARD.model_copy(update={"task": "graph"})
FAMILY = [
    ("generator", {}),
    ("trident", {}),
    ("random-graph", {}),
    ("stealgnn-1", {}),
    ("stealgnn-2", {}),
    ("stealgnn-3", {}),
    ("stealgnn-3", {"structure": "full"}),
    ("real-data", {"epochs": 40}),
]


@pytest.mark.parametrize(("method", "settings"), FAMILY)
def test_each_copies_a_node_model_within_its_budget(run_locally, victim, method, settings):
    pool = victim if method == "real-data" else None
    run, scores, _ = run_locally(victim, method, 3000, settings | {"lr": 0.01}, pool, output="probs")
    assert scores.fidelity > 0.7 > 4 * scores.majority_fidelity
    assert run.traffic.queries == run.server_queries == scores.queries == 3000


@pytest.mark.parametrize(("method", "settings"), FAMILY)
def test_each_copies_a_link_model(run_locally, link_victim, method, settings):
    pool = link_victim if method == "real-data" else None
    tuned = {"lr": 0.01} if pool else {"lr": 0.01, "alpha": 5, "scale": 0.5}
    run, scores, _ = run_locally(link_victim, method, 12_000, settings | tuned, pool, output="probs")
    assert scores.fidelity > scores.majority_fidelity + 0.1
    assert run.traffic.queries == run.server_queries <= 12_000


class Recorder:
    """An oracle that answers by a rule, and keeps the queries."""

    def __init__(self, card, rule=lambda query: np.zeros(query.rows, "i8")):
        self.card, self.rule, self.seen = card, rule, []

    def ask(self, query):
        check(query, self.card)
        self.seen.append(query)
        labels = self.rule(query)
        return Answer(
            labels, np.eye(self.card.classes, dtype="f4")[labels] if self.card.output == "probs" else None
        )


def commonest_of_three(query):
    return np.stack([np.bincount(query.batch, column) for column in query.x.T[:3]]).argmax(0)


@pytest.mark.parametrize(
    ("method", "settings", "output"),
    [*((*each, "labels") for each in FAMILY[:-1]), ("generator", {}, "probs")],
)
def test_each_learns_a_rule_about_whole_graphs(method, settings, output):
    torch.manual_seed(0)
    roomy = LIMITS.model_copy(update={"max_nodes": 1000})
    oracle = Recorder(GRAPH_CARD.model_copy(update={"output": output, "limits": roomy}), commonest_of_three)
    *_, last = build_attack(method, settings | {"arch": "sage", "hidden": 16}).run(oracle, 200, None)
    assert 188 < sum(query.rows for query in oracle.seen) <= 200
    assert all(query.rows > 1 and query.edges.shape[1] > len(query.x) for query in oracle.seen)
    fresh = GraphGenerator(GRAPH_CARD, "cosine")(200)
    truth = commonest_of_three(fresh.query())
    assert (fresh.logits(last.model).argmax(1).numpy() == truth).mean() > np.bincount(
        truth
    ).max() / 200 + 0.15


def test_real_data_copies_a_graph_model(run_locally, graph_victim):
    run, scores, _ = run_locally(graph_victim, "real-data", 300, {"arch": "gin", "epochs": 60}, graph_victim)
    assert scores.fidelity > 2 * scores.majority_fidelity and run.server_queries == 300
    with pytest.raises(GmlaasError, match="no entropy term"):
        run_locally(graph_victim, "real-data", 10, {"entropy": 0.1}, graph_victim)


@pytest.mark.parametrize("arch", GRAPH_BACKBONES)
def test_trident_trains_every_graph_backbone(run_locally, graph_victim, arch):
    usual, off = (
        run_locally(graph_victim, "trident", 5, {"arch": arch, "alpha": 125, "light": light})
        for light in (True, False)
    )
    assert usual[0].server_queries == 5
    assert read_info(usual[2] / "surrogate").sha256 != read_info(off[2] / "surrogate").sha256


@pytest.mark.parametrize("feature_range", [(0, 1), (-2, 3)])
def test_the_graph_generator_learns_features_and_edges_and_stays_in_range(feature_range):
    torch.manual_seed(0)
    generator = GraphGenerator(GRAPH_CARD.model_copy(update={"feature_range": feature_range}), "full")
    adam, before = torch.optim.Adam(generator.parameters(), lr=3e-4), generator(60)
    for _ in range(40):
        graph = generator(12)
        density = graph.batch[graph.edge_index[0]].bincount() / graph.batch.bincount()
        adam.zero_grad()
        (-graph.x[:, 0].mean() - graph.structure_gain(density)).backward()
        adam.step()
    after, (low, high) = generator(60), feature_range
    assert after.x[:, 0].mean() > before.x[:, 0].mean() + 0.05 * (high - low)
    assert generator.edge_bias.any() and after.batch[after.edge_index].diff(dim=0).eq(0).all()
    assert low <= after.x.min() and after.x.max() <= high
    assert after.x.sum(1).eq(1).all() == (feature_range == (0, 1))


def test_link_queries_share_their_anchors_and_repeat_no_pair():
    oracle = Recorder(LINK_CARD.model_copy(update={"limits": LIMITS.model_copy(update={"max_nodes": 15})}))
    list(build_attack("trident", {}).run(oracle, 71, None))
    assert [query.rows for query in oracle.seen] == [35, 35, 1]
    first, second, _ = oracle.seen
    assert (first.x == second.x).all(1).tolist() == [True] * ANCHORS + [False] * 7
    assert len({frozenset(pair) for pair in first.pairs.T}) == 35 and first.pairs.max(0).min() >= ANCHORS


@pytest.mark.parametrize("card", [LINK_CARD, GRAPH_CARD], ids=lambda card: card.task)
def test_joined_graphs_keep_their_answers(card):
    attack = build_attack("trident", {"tau": 0})
    generator, model = attack.generator(card, "cosine"), build_network(card, attack.arch, attack.hidden)
    parts = [generator(rows) for rows in (7, 3, 12)]
    torch.testing.assert_close(
        Generated.join(parts).logits(model), torch.cat([part.logits(model) for part in parts])
    )


def test_reviews_forget_the_oldest_queries_past_the_memory_limit(monkeypatch):
    monkeypatch.setattr(online, "MEMORY_BYTES", 1000)
    attack = build_attack("trident", {})
    trainer, generator = online.OnlineTrainer(attack, LINK_CARD, 100), attack.generator(LINK_CARD, "vae")
    graphs = [generator(10).detached() for _ in range(5)]  # of 320 bytes each
    for graph in graphs:
        trainer.learn(graph, torch.zeros(10, dtype=torch.long))
    assert torch.cat([example.graph.x for example in trainer._examples]).equal(Generated.join(graphs[2:]).x)


def test_generator_fits_probabilities_by_squared_error_and_labels_by_cross_entropy():
    errors, logits = SquaredErrorTrainer(build_attack("generator", {}), CARD, 1).row_losses, torch.zeros(1, 2)
    assert errors(logits, torch.tensor([[0.9, 0.1]])).item() == pytest.approx(0.4**2)
    assert errors(logits, torch.tensor([0])).item() == pytest.approx(np.log(2))


@pytest.mark.parametrize(
    "change",
    [
        {"light": False},
        {"kl_weight": 5},
        {"preheat": 0.5},
        {"temperature": 0.1},
        {"generator_lr": 0},
        {"entropy": 0.1},
    ],
)
def test_every_part_of_trident_acts_on_the_surrogate(run_locally, victim, change):
    usual, changed = (run_locally(victim, "trident", 120, settings)[2] for settings in ({}, change))
    assert read_info(usual / "surrogate").sha256 != read_info(changed / "surrogate").sha256


def test_the_light_surrogate_waits_for_the_preheat(run_locally, victim):
    never, off = (
        run_locally(victim, "trident", 120, settings)[2] for settings in ({"preheat": 1}, {"light": False})
    )
    assert read_info(never / "surrogate").sha256 == read_info(off / "surrogate").sha256


@pytest.mark.parametrize(("alpha", "requests"), [(1, 2), (5, 10), (25, 50)])
def test_the_budget_ratio_buys_more_iterations_for_the_same_queries(run_locally, victim, alpha, requests):
    traffic = run_locally(victim, "trident", 500, {"alpha": alpha})[0].traffic
    assert (traffic.queries, traffic.requests) == (500, requests)


@pytest.mark.parametrize("method", ["trident", "stealgnn-2", "generator"])
def test_the_generator_raises_the_surrogates_loss(method):
    def asked_loss(generator_lr):
        torch.manual_seed(0)
        attack = build_attack(method, {"generator_lr": generator_lr, "lr": 1e-9, "skip": 0, "scale": 5})
        *_, last = attack.run(oracle := Recorder(CARD), 1200, None)
        return np.mean(
            [
                -last.model(**inputs_of(query)).log_softmax(1)[:, 0].mean().item()
                for query in oracle.seen[-20:]
            ]
        )

    assert asked_loss(0.02) > 1.3 * asked_loss(0)


def test_edges_join_exactly_the_nodes_whose_cosine_passes_tau():
    generator = build_attack("trident", {"tau": 0.3, "alpha": 5}).generator(CARD, "cosine")
    graph = generator(50)
    cosine = torch.cosine_similarity(graph.x[:, None], graph.x, dim=2).fill_diagonal_(0)
    assert graph.edge_index.numel() and graph.edge_index.equal((cosine > 0.3).nonzero().T)


def test_the_full_matrix_learns_the_edges_that_gain():
    torch.manual_seed(0)
    generator = build_attack("stealgnn-3", {"nodes": 6, "alpha": 1}).generator(CARD, "full")
    adam = torch.optim.Adam([generator.edge_bias], lr=1e-4)
    for _ in range(150):
        graph = generator(6)
        joined = (torch.tensor([0, 1]) == graph.edge_index.T).all(1).any()
        adam.zero_grad()
        (-graph.structure_gain(joined * torch.tensor([1.0, 1, 0, 0, 0, 0]))).backward()
        adam.step()
    graphs = [generator(6) for _ in range(50)]
    assert sum([0, 1] in graph.edge_index.T.tolist() for graph in graphs) > 45


@pytest.mark.parametrize("arch", ["gcn", "gat", "sage"])
def test_the_light_surrogate_is_smaller_inherits_and_imitates(arch):
    torch.manual_seed(0)
    surrogate = build_network(CARD, arch)
    light = LightSurrogate(surrogate, lr=0.02)
    graph = Generated(torch.randn(9, 8), torch.tensor([[0, 1], [1, 0]]))
    teacher = 3 * graph.logits(surrogate).detach()
    untrained = light.fit(graph, teacher, teacher.argmax(1), kl_weight=50, steps=0)
    for own, parent in zip(*(m.encoder.convs[0].parameters() for m in (light.model, surrogate)), strict=True):
        assert own.numel() * 4 == parent.numel() and own.equal(parent[tuple(map(slice, own.shape))])
    trained = light.fit(graph, teacher, teacher.argmax(1), kl_weight=50, steps=60)
    assert row_kl(trained, teacher).mean() < row_kl(untrained, teacher).mean() / 5


def test_a_diverged_surrogate_is_an_error(run_locally, victim):
    with pytest.raises(GmlaasError, match="diverged"):
        run_locally(victim, "random-graph", 120, {"lr": 1e30})
