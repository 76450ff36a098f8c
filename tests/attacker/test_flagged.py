"""Attacks that a server shuts out."""

import sqlite3
import sys
from contextlib import closing, contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch

import gmlaas
from gmlaas.trials.hosting import local_transport
from gmlaas.trials.pools import pool_for
from gmlaas_attacker.attacks import ATTACKS, Attack, Step, build_attack
from gmlaas_attacker.runs import guessing
from gmlaas_attacker.runs.folder import checkpoints, read_run
from gmlaas_attacker.runs.runner import run_attack
from gmlaas_attacker.surrogates.building import linear_gcn
from gmlaas_attacker.transports.keyring import Keyring
from gmlaas_shared.errors import Flagged
from gmlaas_shared.query import Answer, Query


class Guarded:
    """A key that is flagged by the request that would take it past `rows` answers."""

    def __init__(self, transport, rows, max_rows=None):
        self.usage, self.card, self._send = transport.usage, transport.card, transport.send
        self.left, self.refused = rows, 0
        if max_rows:
            limits = self.card.limits.model_copy(update={"max_rows": max_rows})
            self.card = self.card.model_copy(update={"limits": limits})

    def send(self, query, idempotency_key):
        self.left -= query.rows
        if self.left < 0:
            self.refused += 1
            raise Flagged("flagged")
        return self._send(query, idempotency_key)

    def clear(self):
        self.left = float("inf")


@pytest.fixture(scope="module")
def victims(victim, link_victim, graph_victim):
    return {"node": victim, "link": link_victim, "graph": graph_victim}


@contextmanager
def guarded(victim, rows, max_rows=None, **policy):
    with local_transport(victim, rate="off", device="cpu", **policy) as transport:
        yield Guarded(transport, rows, max_rows)


def attack(transport, victim, method, out, budget=1000, settings=None, **options):
    pool = pool_for(victim, build_attack(method, settings or {}))
    if pool and method == "knockoff" and pool.graph.batch is None:
        pool = replace(pool, name="other", foreign=True)
    return run_attack(
        transport, method=method, budget=budget, out=out, settings=settings, pool=pool, **options
    )


def weights(run):
    return torch.cat([each.flatten() for each in gmlaas.load_model(run / "surrogate").state_dict().values()])


def settings_for(method, task):
    quick = {"real-data": {"epochs": 5}, "early": {"method": "boundary"}} if task == "link" else {}
    return quick.get(method, {"epochs": 20} if method == "real-data" else {})


EVERY = [(method, task) for method in ATTACKS for task in build_attack(method, {}).tasks]


@pytest.mark.parametrize(("method", "task"), EVERY)
def test_every_attack_learns_from_the_true_answers_and_from_no_guess(
    victims, tmp_path, monkeypatch, method, task
):
    """The refusal comes within the first round. Other guesses must then give the same surrogate."""
    victim, guess = victims[task], guessing.Guesser.guess
    plan = {"budget": 200, "settings": settings_for(method, task)}
    # A request must hold a connected part of what these ask.
    max_rows = 10 if (method, task) in [("knockoff", "node"), ("real-data", "node")] else 6

    def other_guess(guesser, query):
        labels = (guess(guesser, query).labels + 1) % guesser._card.classes
        return Answer(labels)

    for name in ("run", "other"):
        with guarded(victim, 15, max_rows) as key:
            run = attack(key, victim, method, tmp_path / name, **plan)
        monkeypatch.setattr(guessing.Guesser, "guess", other_guess)
    scores = gmlaas.evaluate(tmp_path / "other", victim, curve=False)
    assert (run.status, scores.status, key.refused) == ("flagged", "flagged", 1)
    assert 0 < scores.queries == run.traffic.queries == run.server_queries <= 15
    assert weights(tmp_path / "run").equal(weights(tmp_path / "other"))


@pytest.mark.parametrize(
    ("method", "rows", "max_rows", "output", "least"),
    [
        ("boundary", 150, None, "probs", 0.3),  # within its calibration
        ("forms-free", 550, None, "probs", 0.4),  # within its search
        ("forms-free", 610, None, "probs", 0.4),
        ("near-copies", 100, None, "probs", 0.4),  # which has only one round
        ("real-data", 200, 100, "labels", 0.8),
    ],
)
def test_an_unfinished_first_round_still_teaches(victim, tmp_path, method, rows, max_rows, output, least):
    settings = {"epochs": 40} if method == "real-data" else {}
    with guarded(victim, rows, max_rows, output=output) as key:
        attack(key, victim, method, tmp_path, 2000, settings)
    assert gmlaas.evaluate(tmp_path, victim).fidelity > least


class OneRound(Attack):
    """Knows nothing of guesses. Its surrogate picks the class with the nearest mean."""

    knowledge = "real data"

    def run(self, oracle, budget, pool):
        x = pool.x[pool.rows[torch.randperm(len(pool.rows))[:budget]]]
        labels = torch.tensor(
            np.concatenate([oracle.ask(Query(part.numpy())).labels for part in x.split(50)])
        )
        means = torch.stack([x[labels == label].mean(0) for label in range(oracle.card.classes)])
        yield Step(linear_gcn(means, -means.square().sum(1) / 2))


def test_guesses_do_little_harm_to_an_attack_that_takes_them_for_answers(victim, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "own_attacks", sys.modules[__name__])
    with guarded(victim, 100) as key:
        run = attack(key, victim, "own_attacks:OneRound", tmp_path)
    assert run.traffic.queries == 100 and gmlaas.evaluate(tmp_path, victim).fidelity > 0.7
    with closing(sqlite3.connect(tmp_path / "journal.sqlite")) as journal:
        assert journal.execute("SELECT count(*) FROM requests").fetchone() == (2,)


@pytest.mark.parametrize("task", ["node", "link", "graph"])
def test_a_first_request_that_is_refused_leaves_a_surrogate_of_one_class(victims, tmp_path, task):
    with guarded(victims[task], 0) as key:
        run = attack(key, victims[task], "boundary", tmp_path)
    scores = gmlaas.evaluate(tmp_path, victims[task])
    assert (run.status, run.server_queries, scores.queries) == ("flagged", 0, 0)
    assert scores.best_fidelity <= scores.majority_fidelity + 1e-9 and np.isfinite(scores.risk)


def test_a_tactic_that_got_answers_only_to_its_own_queries_has_learned_nothing(victim, tmp_path):
    with guarded(victim, 1) as key:
        run = attack(key, victim, "dilute", tmp_path, settings={"mix": "across"})
    assert (run.status, run.traffic.queries) == ("flagged", 1) and not weights(tmp_path).any()


@pytest.mark.parametrize(("method", "rows"), [("mimic", 0), ("mimic", 25), ("trident", 50)])
def test_a_cleared_key_resumes_to_the_end_of_an_unbroken_run(victim, tmp_path, method, rows):
    with guarded(victim, rows) as key:
        flagged = attack(key, victim, method, tmp_path / "run", 100)
        before = weights(tmp_path / "run")
        again = attack(key, victim, method, tmp_path / "run", 100, resume=True)
        assert (again.status, again.traffic) == ("flagged", flagged.traffic)
        assert weights(tmp_path / "run").equal(before)
        key.clear()
        run = attack(key, victim, method, tmp_path / "run", 100, resume=True)
        assert (run.status, run.traffic.queries, run.server_queries) == ("finished", 100, 100)
        attack(key, victim, method, tmp_path / "unbroken", 100)
    assert weights(tmp_path / "run").equal(weights(tmp_path / "unbroken"))
    assert list(checkpoints(tmp_path / "run")) == list(checkpoints(tmp_path / "unbroken"))
    assert read_run(tmp_path / "run") == run


def test_a_flagged_key_passes_its_turn_and_is_not_asked_again(victim, tmp_path):
    with local_transport(victim, rate="off") as first:
        keys = [Guarded(first, 12), Guarded(first.another(), 0), Guarded(first.another(), 60)]
        ring = Keyring(keys)
        run = attack(ring, victim, "trident", tmp_path, 120)
        assert (run.status, run.server_queries) == ("flagged", 72)
        assert [key.refused for key in keys] == [1, 1, 1]
        keys[1].clear()
        run = attack(ring, victim, "trident", tmp_path, 120, resume=True)
        assert (run.status, run.server_queries, keys[1].usage().queries) == ("finished", 120, 48)


@pytest.mark.parametrize("order", [1, -1])
def test_a_ring_of_a_spent_key_and_a_flagged_one_ends_as_flagged(victim, tmp_path, order):
    with local_transport(victim, rate="off", budget=120) as first:
        run = attack(Keyring([first, Guarded(first.another(), 0)][::order]), victim, "trident", tmp_path)
    assert (run.status, run.traffic.queries) == ("flagged", 120)
