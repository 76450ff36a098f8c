"""Budgets, throttling and resuming, against real servers."""

import os
import sys

import numpy as np
import pytest

import gmlaas
from gmlaas.trials.hosting import local_transport
from gmlaas_attacker.attacks import Attack, Step
from gmlaas_attacker.runs.folder import checkpoints, read_run
from gmlaas_attacker.runs.runner import run_attack
from gmlaas_shared.backbones import Network, Spec
from gmlaas_shared.models.folder import read_info
from gmlaas_shared.query import Query


def attack(server, key, out, budget, **more):
    options = {"method": "trident", "model": "digits", "quiet": True} | more
    return gmlaas.attack(server.url, key=key, out=out, budget=budget, **options)


def test_it_waits_when_throttled_and_fits_a_small_burst(server, tmp_path):
    key = server.new_key(rate="20/s")  # a burst of 300
    run = attack(server, key, tmp_path / "run", 340, settings={"nodes": 1000, "alpha": 1})
    usage = server.client(key).get("/v1/usage").json()
    assert (run.status, run.traffic.queries, usage["queries"], usage["requests"]) == ("finished", 340, 340, 2)
    assert run.traffic.requests == 2 + usage["throttled"] <= 4 and run.traffic.throttled_seconds >= 1
    assert (
        run.traffic.bytes_sent > 340 * 64 * 4
        and run.traffic.latency_ms["p99"] >= run.traffic.latency_ms["p50"] > 0
    )


def test_it_spends_all_of_a_smaller_server_budget(server, victim, tmp_path):
    key = server.new_key(budget=1001)
    run = attack(server, key, tmp_path / "run", 5000, settings={"lr": 0.01})
    assert (run.status, run.traffic.queries, run.server_queries) == ("out of server budget", 1001, 1001)
    assert gmlaas.evaluate(tmp_path / "run", victim).fidelity > 0.5
    with pytest.raises(gmlaas.GmlaasError, match="already spent"):
        attack(server, key, tmp_path / "other", 10)
    assert attack(server, server.new_key(), tmp_path / "run", 5000, settings={"lr": 0.01}, resume=True) == run
    with pytest.raises(gmlaas.GmlaasError, match="not a run folder"):
        attack(server, server.new_key(), tmp_path / "typo", 5000, resume=True)


def test_a_budget_that_someone_else_drains_still_leaves_a_surrogate(victim, tmp_path):
    with local_transport(victim, budget=500) as transport:

        def drain(spent, allowed, notes):
            if spent == 120:
                transport.send(Query(nodes=np.arange(375)), "other client")

        run = run_attack(transport, method="trident", budget=500, out=tmp_path, progress=drain)
    assert (run.status, run.traffic.queries) == ("out of server budget", 120)
    assert read_info(tmp_path / "surrogate").notes["queries"] == 120


def test_a_reply_lost_after_the_charge_is_not_paid_twice(victim, tmp_path):
    plan = {"method": "trident", "budget": 120, "out": tmp_path}
    with local_transport(victim, output="probs") as transport:
        send = transport.send

        def lose_the_fifth(query, idempotency_key):
            answer = send(query, idempotency_key)
            if idempotency_key.endswith("-4"):
                raise KeyboardInterrupt
            return answer

        transport.send = lose_the_fifth
        with pytest.raises(KeyboardInterrupt):
            run_attack(transport, **plan)
        assert (transport.usage().queries, read_run(tmp_path).traffic.queries) == (60, 48)
        transport.send = send
        with pytest.raises(gmlaas.GmlaasError, match="started with alpha 20"):
            run_attack(transport, **plan, resume=True, settings={"alpha": 2})
        for _ in range(2):
            assert (
                run_attack(transport, **plan, resume=True).traffic.queries == transport.usage().queries == 120
            )


class Unseeded(Attack):
    def run(self, oracle, budget, pool):
        oracle.ask(Query(np.random.default_rng().random((1, 64), "f4")))
        yield Step(gmlaas.load_model(os.environ["VICTIM"]))
        raise KeyboardInterrupt


def test_a_replay_that_differs_stops_before_it_pays(victim, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "own_attacks", sys.modules[__name__])
    monkeypatch.setenv("VICTIM", str(victim))
    plan = {"method": "own_attacks:Unseeded", "budget": 9, "out": tmp_path}
    with local_transport(victim) as transport:
        with pytest.raises(KeyboardInterrupt):
            run_attack(transport, **plan)
        with pytest.raises(gmlaas.GmlaasError, match="differs from the journal"):
            run_attack(transport, **plan, resume=True)
        assert transport.usage().queries == 1


class Leaping(Attack):
    """Trains one model in place, whose first bias counts the queries."""

    def run(self, oracle, budget, pool):
        model, spent = Network(Spec(task="node", arch="gcn", features=64, classes=10)), 0
        for rows in (60, 1, 1, 900, 2038):
            spent += len(oracle.ask(Query(np.zeros((rows, 64), "f4"))).labels)
            model.encoder.convs[0].bias.data.fill_(spent)
            yield Step(model, {"spent": spent})


def test_a_step_that_leaps_past_a_mark_leaves_the_one_before_as_a_checkpoint(
    run_locally, victim, monkeypatch
):
    monkeypatch.setitem(sys.modules, "own_attacks", sys.modules[__name__])
    saved = checkpoints(run_locally(victim, "own_attacks:Leaping", 3000)[2])
    assert list(saved) == [60, 62, 962, 3000]
    for queries, path in saved.items():
        assert gmlaas.load_model(path).encoder.convs[0].bias[0] == queries
        assert read_info(path).notes["measures"] == {"spent": queries}


@pytest.mark.real_data
def test_trident_copies_cora_over_http(start_server, tmp_path):
    victim = tmp_path / "cora"
    assert gmlaas.train("Cora", out=victim, device="cpu").notes["accuracy"] >= 0.79
    server = start_server("--model", victim, "--rate", "off")
    run = attack(server, server.new_key(), tmp_path / "run", 30_000, model="cora")
    assert run.traffic.queries == run.server_queries == 30_000
    assert run.traffic.bytes_sent < 30_000 * 1433 * 4.1  # raw float32, not text
    assert gmlaas.evaluate(tmp_path / "run", victim).fidelity >= 0.89
