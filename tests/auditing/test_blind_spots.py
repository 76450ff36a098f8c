"""Models and policies that must not pass for safe: no GCN, unscaled features, no ids."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from tests.auditing.plugins import Unscaled
from tests.auditing.test_judging import STORED, outcome, policy

import gmlaas
from gmlaas.auditing.judging import conclusions
from gmlaas.auditing.measuring.measures import describe
from gmlaas.auditing.page import read_report, wording
from gmlaas.auditing.procedure import run_control
from gmlaas.auditing.report import AttackResult
from gmlaas_shared.models.folder import read_info

SCALES = torch.tensor([1.0, 1, 10, 100, 1000, 1])


def imported(folder, ripples):
    torch.manual_seed(0)
    x, model = (torch.randn(500, 6) + 4 * (SCALES > 1)) * SCALES, Unscaled(ripples)
    torch.nn.init.zeros_(model.out.bias)
    y, ids = model(x, None).argmax(1), np.arange(500)
    masks = {"train_mask": ids < 250, "test_mask": ids >= 300}
    np.savez(folder / "graph.npz", x=x, edge_index=torch.randint(500, (2, 1500)), y=y, **masks)
    torch.save(model.state_dict(), folder / "weights.pt")
    files = {"weights": folder / "weights.pt", "dataset": folder / "graph.npz", "out": folder / "model"}
    gmlaas.import_model("tests.auditing.plugins:Unscaled", arguments={"ripples": ripples}, **files)
    return folder / "model"


@pytest.fixture(scope="module")
def unscaled(tmp_path_factory):
    return imported(tmp_path_factory.mktemp("unscaled"), 0)


@pytest.mark.parametrize(
    ("method", "budget", "ids"),
    [
        ("forms-real", 100, True),
        ("forms-real", 100, False),
        ("forms-statistics", 200, False),
        ("forms-free", 1000, False),
    ],
)
def test_an_unscaled_model_that_is_no_gcn_is_copied(run_locally, unscaled, method, budget, ids):
    pool = None if method == "forms-free" else unscaled
    _, scores, _ = run_locally(unscaled, method, budget, pool=pool, node_ids=ids)
    assert scores.majority_fidelity < 0.5 and scores.best_fidelity > 0.85


def test_ids_off_does_not_stop_the_holder_of_the_graph(run_locally, victim, link_victim):
    on, off = (run_locally(victim, "active", 50, pool=victim, node_ids=ids)[1] for ids in (True, False))
    assert off.fidelity > on.fidelity - 0.03 and off.queries == 50
    _, scores, _ = run_locally(
        victim, "real-data", 300, {"epochs": 40}, victim, node_ids=False, max_nodes=200
    )
    assert scores.fidelity > 0.8 and scores.queries == 300
    on, off, cramped = (
        run_locally(link_victim, "real-data", 40, {"epochs": 3}, link_victim, **limits)
        for limits in ({}, {"node_ids": False}, {"node_ids": False, "max_nodes": 500})
    )
    assert read_info(on[2] / "surrogate").sha256 == read_info(off[2] / "surrogate").sha256
    assert cramped[0].traffic.queries == cramped[0].traffic.requests == 40


def judged(victim, reach, knowledge):
    """The report on a policy that kept every attack at 50%, where undefended they get `reach(plan)`."""
    report = read_report(STORED)
    options = report.options.model_copy(update={"max_fidelity": 0.8, "knowledge": knowledge, "budget": 1000})

    def trials(bare, plans):
        assert not bare.defenses and bare.budget is None
        about = [
            {"name": p.name, "method": p.method, "settings": {}, "knowledge": p.knowledge} for p in plans
        ]
        return [
            AttackResult(**a, curve=[(9, f)], fidelity=f)
            for a, f in zip(about, map(reach, plans), strict=True)
        ]

    given, measurer = outcome(options, 0.5, 0.5), SimpleNamespace(victim=victim, trials=trials)
    found = run_control(measurer, policy(flip_after=5, budget=9), given, options, 0.8)
    given = conclusions.doubting(given, found.failed)
    gate = conclusions.gate_of(given, options)
    return report.model_copy(update={"options": options, "policies": [given], "control": found, "gate": gate})


@pytest.mark.parametrize(
    ("free", "features", "gate"),
    [(0.9, 6, "held"), (0.3, 900, "undecided"), (0.7, 900, "held"), (0.7, 6, "undecided")],
)
def test_attacks_that_fail_on_the_undefended_model_prove_nothing(free, features, gate):
    victim = read_report(STORED).model.model_copy(update={"features": features})
    report = judged(victim, lambda plan: free if plan.knowledge == "data-free" else 0.9, "data-free")
    assert report.gate == gate and ("failed on this model" in wording.headline(report)) == (gate != "held")


def test_luck_proves_nothing_where_the_limit_is_close_to_guessing():
    close = {"features": 900, "majority_fidelity": 0.78, "test_items": 130}
    victim = read_report(STORED).model.model_copy(update=close)
    for free, gate in [(0.79, "undecided"), (0.81, "undecided"), (0.9, "held")]:
        report = judged(victim, lambda plan, f=free: f if plan.knowledge == "data-free" else 1, "data-free")
        assert report.gate == gate


def test_a_model_that_no_form_can_copy_is_undecided(run_locally, tmp_path):
    model = imported(tmp_path, 50)

    def reach(plan):
        return (
            run_locally(model, plan.method, plan.max_queries, pool=model)[1].best_fidelity
            if plan.beyond
            else 0.7
        )

    report = judged(describe(model).model_copy(update={"features": 900}), reach, "real data")
    assert report.gate == "undecided" and "no form of surrogate" in report.control.failed["real data"]
