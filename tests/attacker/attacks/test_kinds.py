"""Attacks on regression and multi-label models, with edge fields, coded columns and targets."""

import numpy as np
import pytest
import torch

import gmlaas
from gmlaas.trials.hosting import local_transport
from gmlaas.trials.pools import pool_for
from gmlaas_attacker.attacks import ATTACKS, Pool, build_attack
from gmlaas_attacker.oracle import with_limits
from gmlaas_attacker.queries.held_graph import ask_held
from gmlaas_attacker.queries.statistics import on_cycles
from gmlaas_attacker.runs.runner import run_attack
from gmlaas_attacker.surrogates import contest
from gmlaas_attacker.surrogates.building import build_network
from gmlaas_attacker.surrogates.scales import InputScales
from gmlaas_shared.datasets import stored_dataset
from gmlaas_shared.errors import Flagged, Unsupported
from gmlaas_shared.graphs.tensors import Graph
from gmlaas_shared.models.folder import read_info

NODES, SIZE = 1200, 6


def trained(folder, task, kind):
    """Rings whose answers depend on a code, on a column in large units, and on their edges."""
    random, ids = np.random.default_rng(0), np.arange(NODES)
    ring = np.stack([ids, ids // SIZE * SIZE + (ids + 1) % SIZE])
    code, bond, size = (
        random.integers(3, size=NODES),
        random.integers(2, size=NODES),
        random.normal(size=NODES),
    )
    y = np.stack([(code == 1) - 1 / 3 + size / 3, bond + bond[ring[1].argsort()] - 1 + size / 3], 1)
    arrays = {
        "x": np.stack([code, 50 + 10 * size], 1),
        "edge_index": np.hstack([ring, ring[::-1]]),
        "edge_attr": np.tile(np.stack([bond, 9 * random.random(NODES)], 1), (2, 1)),
        "edge_weight": np.tile(1 + random.random(NODES) / 9, 2),
        "edge_type": np.repeat([0, 1], NODES),
    }
    if task == "graph":
        arrays["batch"], y = ids // SIZE, y.reshape(-1, SIZE, 2).mean(1)
    np.savez(folder / "rings.npz", y=y > 0 if kind == "labels" else 100 * y, **arrays)
    (folder / "rings.dataset.toml").write_text(f'kind = "{kind}"\ncategories = [0]\nedge_categories = [0]')
    gmlaas.train(folder / "rings.npz", out=folder / kind, hidden=16, layers=2, epochs=30, device="cpu")
    return folder / kind


@pytest.fixture(scope="module")
def victims(tmp_path_factory):
    kinds = {"node": "labels", "graph": "values"}
    return {task: trained(tmp_path_factory.mktemp(task), task, kind) for task, kind in kinds.items()}


@pytest.fixture
def briefly(monkeypatch):
    monkeypatch.setattr(contest, "STEPS", dict.fromkeys(contest.STEPS, 0.1))


class Watched:
    """A transport that keeps what was answered, may lack `targets`, and fails after `answers` requests."""

    def __init__(self, transport, targets=True, answers=None, failure=KeyboardInterrupt):
        self.card, self.usage = with_limits(transport.card, targets=targets), transport.usage
        self.sent, self._send, self._answers, self._failure = [], transport.send, answers, failure

    def send(self, query, key):
        if len(self.sent) == self._answers:
            raise self._failure
        assert self.card.limits.targets or query.targets is None
        self.sent.append(query)
        return self._send(query, key)

    def ask(self, query):
        return self.send(query, query.digest())[0]


def held(victim):
    """The training items. `pool_for` would leave out every ring, for having the shape of a test graph."""
    data = stored_dataset(victim)
    if data.task == "node":
        return Pool("rings", data.graph, data.train)
    return Pool("rings", data.graph.take(data.train), torch.arange(len(data.train)), real=len(data.train))


def attack(transport, victim, out, method, budget, resume=False, inner=None, **settings):
    settings |= {"method": inner} if inner else {}
    pool = None if build_attack(method, settings).knowledge == "data-free" else held(victim)
    plan = {"method": method, "budget": budget, "settings": settings}
    return run_attack(transport, out=out, pool=pool, resume=resume, **plan)


def serving(victim, **policy):
    return local_transport(victim, rate="off", device="cpu", **policy)


@pytest.mark.parametrize("task", ["node", "graph"])
@pytest.mark.parametrize("method", ["mimic", "active"])
def test_statistics_and_real_data_copy_the_new_kinds(victims, tmp_path, monkeypatch, task, method):
    monkeypatch.setattr(contest, "STEPS", dict.fromkeys(contest.STEPS, 3))
    with serving(victims[task], node_ids=False) as transport:
        run = attack(
            transport,
            victims[task],
            tmp_path / "run",
            method,
            120,
            **({"rows": 99} if method == "mimic" else {}),
        )
        assert run.traffic.queries == transport.usage().queries == 120
    scores = gmlaas.evaluate(tmp_path / "run", victims[task], curve=False)
    assert scores.balanced_fidelity > 0.75


@pytest.mark.parametrize(("task", "targets"), [("node", True), ("node", False), ("graph", True)])
@pytest.mark.parametrize("method", ["boundary", "mimic", "forms-real", "early", "vote", "dilute"])
def test_every_query_is_valid_and_counted(victims, tmp_path, briefly, task, targets, method):
    settings = {"inner": "boundary"} if method in ("early", "dilute") else {}
    with serving(victims[task], node_ids=False) as transport:
        watched = Watched(transport, targets)
        run = attack(watched, victims[task], tmp_path / "run", method, 25, **settings)
        assert run.status == "finished" and 0 < run.traffic.queries == transport.usage().queries <= 25
    assert any(query.edge_count for query in watched.sent)
    assert any(query.targets is not None for query in watched.sent) == (task == "node" and targets)


@pytest.mark.parametrize("task", ["node", "graph"])
@pytest.mark.parametrize("failure", [KeyboardInterrupt(), Flagged("no more")], ids=["killed", "flagged"])
def test_a_run_resumes_to_the_same_surrogate(victims, tmp_path, briefly, task, failure):
    victim, plan = victims[task], {"method": "vote", "budget": 40, "rows": 8}
    with serving(victim, output="probs") as transport:
        attack(transport, victim, tmp_path / "whole", **plan)
        paid, failing = transport.usage().queries, Watched(transport, answers=2, failure=failure)
        if isinstance(failure, Flagged):
            assert attack(failing, victim, tmp_path / "run", **plan).status == "flagged"
        else:
            with pytest.raises(KeyboardInterrupt):
                attack(failing, victim, tmp_path / "run", **plan)
        run = attack(transport, victim, tmp_path / "run", resume=True, **plan)
        assert run.traffic.queries == paid == transport.usage().queries / 2
    assert read_info(tmp_path / "run/surrogate").sha256 == read_info(tmp_path / "whole/surrogate").sha256


def test_the_other_attacks_refuse_in_one_line(victims):
    with serving(victims["node"]) as transport:
        card, able = transport.card, set()
    for name in ATTACKS:
        method = build_attack(name, {})
        try:
            method.check(name, card, pool_for(victims["node"], method))
            able.add(name)
        except Unsupported as refusal:
            assert str(refusal).startswith(name) and "\n" not in str(refusal)
    assert able == {"boundary", "noise", "mimic", "active", "forms-real", "dilute", "early", "vote", "pad"}
    with pytest.raises(Unsupported, match="trident cannot send coded columns"):
        build_attack("trident", {}).check("trident", card.model_copy(update={"kind": "classes"}), None)


@pytest.mark.parametrize("max_nodes", [NODES, 5])
def test_targets_get_the_answers_that_ids_do(victims, max_nodes):
    pool = held(victims["node"])
    graph, answers = pool.with_rows(pool.sample(7)), []
    for policy in ({}, {"node_ids": False, "max_nodes": max_nodes}):
        with serving(victims["node"], output="probs", **policy) as transport:
            answers.append(ask_held(Watched(transport), graph).probs)
            assert transport.usage().queries == 7
    np.testing.assert_allclose(*answers, atol=1e-5)


@pytest.mark.parametrize("place", ["apart", "downstream", "upstream"])
def test_padding_is_real_and_unpaid(victims, tmp_path, briefly, place):
    victim = victims["node"]
    real = held(victim).x.numpy()
    with serving(victim) as transport:
        attack(watched := Watched(transport), victim, tmp_path / "run", "pad", 5, place=place, rows=1)
        assert transport.usage().queries == 5
        with pytest.raises(Unsupported, match="takes targets"):
            attack(Watched(transport, targets=False), victim, tmp_path / "other", "pad", 5)
    for query in watched.sent:
        assert (query.x[-10:, None] == real).all(2).any(1).all()
        source, target = query.edges >= query.node_count - 10
        assert (source & ~target).any() == (place == "upstream")
        assert (~source & target).any() == (place == "downstream")


@pytest.mark.parametrize("arch", ["gine", "gcn", "sage"])
def test_scales_fold_into_the_network(victims, arch):
    graph = held(victims["node"]).graph
    with serving(victims["node"]) as transport:
        card = transport.card.model_copy(update={"categories": ()} if arch == "gcn" else {})
    scales, network = InputScales(card, graph), build_network(card, arch, embedded=True).eval()
    before = scales.standard(graph).logits(network)
    torch.testing.assert_close(graph.logits(scales.folded(network)), before, atol=1e-4, rtol=1e-4)


def test_cycles_are_told_from_bridges():
    edges = torch.tensor([[0, 1, 2, 3, 3, 4, 5, 6, 6], [1, 2, 3, 1, 4, 5, 6, 4, 7]])
    graph = Graph(torch.empty(8, 0), torch.cat([edges, edges.flip(0)], 1), batch=torch.zeros(8).long())
    assert on_cycles(Graph.join([graph, graph])).tolist() == 4 * [0, 1, 1, 1, 0, 1, 1, 1, 0]
