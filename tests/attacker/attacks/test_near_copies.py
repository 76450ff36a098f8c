"""The attack by near copies."""

import shutil

import pytest

import gmlaas
from gmlaas.trials.hosting import local_transport
from gmlaas.trials.pools import pool_for
from gmlaas_attacker.attacks.active import Active
from gmlaas_attacker.runs.runner import run_attack
from gmlaas_attacker.transports.keyring import spread

KEYS = 20


@pytest.fixture(scope="module")
def defended(tmp_path_factory, victim):
    folder = shutil.copytree(victim, tmp_path_factory.mktemp("copies") / "digits")
    gmlaas.defend(folder, "decoy", seed=0)
    return folder


def test_one_key_copies_an_undefended_model(run_locally, victim):
    run, scores, _ = run_locally(victim, "near-copies", 200, {"rows": 50}, victim, output="probs")
    assert scores.fidelity > 0.8 and run.server_queries == 200


def test_it_finds_the_keys_that_outlast_decoy(defended, tmp_path):
    """Each key is judged alone here. With evidence across keys, there may be none to find."""
    policy = {"defense": ["decoy"], "defenses": {"decoy": {"across_keys": False}}, "output": "probs"}
    with local_transport(defended, rate="off", secret="fixed", **policy) as first:
        run = run_attack(
            spread([first, *(first.another() for _ in range(KEYS - 1))]),
            method="near-copies",
            budget=130 * KEYS,
            out=tmp_path,
            settings={"keys": KEYS, "rows": 32},
            pool=pool_for(defended, Active()),
        )
        keys = first._loop.run_until_complete(first._service.store.reports())
    scores = gmlaas.evaluate(tmp_path, defended)
    lasted = sum(key.altered == 130 // 4 for key in keys)  # only its last request got false answers
    assert all(key.flagged for key in keys) and 0 < scores.checkpoints[-1].notes["lasted"] == lasted < KEYS
    assert scores.fidelity > 0.7 and run.server_queries == 130 * KEYS


def test_too_small_a_budget_is_refused(run_locally, victim):
    with pytest.raises(gmlaas.GmlaasError, match="needs 4 queries for each of 20 keys, not 79"):
        run_locally(victim, "near-copies", 79, {"keys": KEYS}, victim)
