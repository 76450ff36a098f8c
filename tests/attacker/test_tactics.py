"""The methods that wrap another, and `mimic`, which they wrap by default."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from gmlaas import GmlaasError
from gmlaas.trials.hosting import local_transport
from gmlaas.trials.pools import pool_for
from gmlaas_attacker.attacks import build_attack
from gmlaas_attacker.attacks.active import Active
from gmlaas_attacker.runs.runner import run_attack
from gmlaas_shared.query import Query


class Recorder:
    """An Oracle on the real service that keeps what it was asked."""

    def __init__(self, transport):
        self.transport, self.card, self.asked = transport, transport.card, []

    def ask(self, query):
        self.asked.append(query)
        return self.transport.send(query, str(len(self.asked)))[0]


def relayed(victim, method, settings, query, pool=None, **policy):
    """The answer that an attack would get through a tactic, the true one, and the requests sent."""
    torch.manual_seed(0)
    with local_transport(victim) as plain, local_transport(victim, secret="fixed", **policy) as served:
        relay = build_attack(method, settings).relay(recorder := Recorder(served), 10_000, pool)
        return relay.ask(query), plain.send(query, "true")[0], recorder.asked


@pytest.fixture(scope="module")
def pool(victim):
    return pool_for(victim, Active())


@pytest.fixture(scope="module")
def probes(pool):
    return Query(pool.x[:300].numpy() * np.float32(0.9))


@pytest.mark.parametrize(
    ("method", "settings"),
    [("mimic", {}), ("mimic", {"nodes": 8}), ("dilute", {}), ("early", {}), ("vote", {"method": "mimic"})],
)
def test_each_copies_an_undefended_node_model(run_locally, victim, method, settings):
    run, scores, _ = run_locally(victim, method, 600, settings | {"rows": 50}, victim, output="probs")
    assert scores.fidelity > 0.85
    assert 500 < run.traffic.queries == run.server_queries <= 600


def test_tactics_nest_and_copy_a_graph_model(run_locally, graph_victim):
    settings = {"method": "dilute", "settings": '{"share": 0.2, "mix": "across"}', "rows": 50}
    run, scores, _ = run_locally(graph_victim, "early", 400, settings, graph_victim, output="probs")
    assert scores.fidelity > 1.5 * scores.majority_fidelity
    assert 300 < run.traffic.queries == run.server_queries <= 400


@pytest.mark.parametrize(("mix", "requests"), [("within", 3), ("across", 12)])
def test_dilution_sends_its_share_of_a_few_real_rows(victim, pool, probes, mix, requests):
    settings = {"share": 0.75, "held": 4, "rows": 100, "mix": mix}
    got, true, asked = relayed(victim, "dilute", settings, probes, pool)
    rows = torch.tensor(np.vstack([query.x for query in asked]))
    real = rows[torch.cdist(rows, pool.x[pool.rows], p=1).min(1).values == 0]
    assert (len(asked), len(rows), len(real), len(real.unique(dim=0))) == (requests, 1200, 900, 4)
    assert (got.labels == true.labels).all()


def test_early_keeps_no_answer_from_after_the_turn_and_stops(victim, probes):
    settings = {"rows": 10, "patience": 2}
    got, true, asked = relayed(victim, "early", settings, probes, flip_after=60, flip_prob=1)
    # Four sentinels are recruited on the way, so five requests fit before the turn.
    assert [query.rows for query in asked] == [10, 11, 12, 13, 14, 14, 14]
    assert (got.labels[:50] == true.labels[:50]).all()


@pytest.mark.parametrize("output", ["labels", "probs"])
def test_voting_undoes_flipping_and_costs_little_without_it(victim, probes, output):
    voted, true, _ = relayed(victim, "vote", {}, probes, flip_after=0, flip_prob=0.3, output=output)
    single, _, _ = relayed(victim, "vote", {"copies": 1}, probes, flip_after=0, flip_prob=0.3, output=output)
    assert (voted.labels == true.labels).mean() > 0.95 > 0.8 > (single.labels == true.labels).mean()
    _, _, asked = relayed(victim, "vote", {}, probes, output=output)
    assert sum(query.rows for query in asked) < 1.1 * probes.rows


@pytest.mark.parametrize("method", ["early", "vote"])
def test_link_queries_keep_their_answers(link_victim, probes, method):
    pairs = np.random.default_rng(0).integers(300, size=(2, 60))
    query = replace(probes, edge_index=pairs[:, :20], pairs=pairs)
    got, true, asked = relayed(link_victim, method, {"rows": 7}, query)
    assert len(asked) > 3 and (got.labels == true.labels).all()


@pytest.mark.parametrize(
    ("method", "settings", "cause"),
    [
        ("early", {"method": "magic"}, "unknown attack 'magic'"),
        ("early", {"settings": {"nodez": 1}}, "nodez: unknown name"),
        ("early", {"settings": "{"}, "bad setting for early"),
        ("early", {"method": "active"}, "asks by id"),
        ("dilute", {"share": 1}, "share"),
        ("vote", {}, "data-free"),
    ],
)
def test_a_bad_plan_costs_nothing(victim, pool, tmp_path, method, settings, cause):
    with local_transport(victim) as transport:
        with pytest.raises(GmlaasError, match=cause):
            run_attack(transport, method=method, budget=50, out=tmp_path, settings=settings, pool=pool)
        assert transport.usage().queries == 0
