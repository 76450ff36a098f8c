"""Models and policies that must not pass for safe: no GCN, unscaled features, no ids."""

import numpy as np
import pytest
import torch
from tests.auditing.plugins import Unscaled

import gmlaas
from gmlaas_shared.models.folder import read_info

SCALES = torch.tensor([1.0, 1, 10, 100, 1000, 1])


@pytest.fixture(scope="module")
def unscaled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unscaled")
    torch.manual_seed(0)
    x, model = (torch.randn(500, 6) + 4 * (SCALES > 1)) * SCALES, Unscaled()
    torch.nn.init.zeros_(model.out.bias)
    y, ids = model(x, None).argmax(1), np.arange(500)
    masks = {"train_mask": ids < 250, "test_mask": ids >= 300}
    np.savez(folder / "graph.npz", x=x, edge_index=torch.randint(500, (2, 1500)), y=y, **masks)
    torch.save(model.state_dict(), folder / "weights.pt")
    files = {"weights": folder / "weights.pt", "dataset": folder / "graph.npz", "out": folder / "model"}
    gmlaas.import_model("tests.auditing.plugins:Unscaled", **files)
    return folder / "model"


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
