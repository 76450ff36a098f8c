"""An attack over several keys that are blocked or oddly limited."""

import shutil

import gmlaas
from gmlaas.trials.hosting import local_transport
from gmlaas.trials.pools import pool_for
from gmlaas_attacker.attacks.active import Active
from gmlaas_attacker.runs.runner import run_attack
from gmlaas_attacker.tactics.resplitting import ResplittingKeyring


def test_neither_blocked_keys_nor_odd_budgets_end_an_attack_unfinished(victim, tmp_path):
    model = shutil.copytree(victim, tmp_path / "digits", ignore=shutil.ignore_patterns("defenses"))
    gmlaas.defend(model, "guard", seed=0)
    own = pool_for(model, Active())
    for method, pool, settings, limits in [
        ("near-copies", own, {"keys": 2, "rows": 32}, {"defense": ["guard"]}),
        (
            "forms-real",
            own,
            {},
            {"budget": 35, "node_ids": False, "max_nodes": 100, "rate": "99999999/s", "burst": 7},
        ),
    ]:
        with local_transport(model, **limits) as first:
            keys, out = ResplittingKeyring([first, first.another()]), tmp_path / method
            run = run_attack(keys, method=method, budget=400, out=out, settings=settings, pool=pool)
        scored = gmlaas.evaluate(out, model).queries
        if "budget" in limits:
            assert scored == run.allowed == 70
        else:
            assert run.status != "unfinished" and scored == run.server_queries
