"""A pool that was not cut against the victim's folder must not raise the score."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch_geometric.utils import subgraph

import gmlaas
from gmlaas.trials.hosting import local_transport
from gmlaas.trials.pools import pool_against, pool_for
from gmlaas_attacker.attacks import build_attack
from gmlaas_attacker.runs.runner import run_attack
from gmlaas_shared.datasets import load_dataset, stored_dataset
from gmlaas_shared.datasets.foreign import are_held, node_keys, shapes
from gmlaas_shared.models.folder import read_info, save_model


def scores_with(pool, method, victim, out, **policy):
    with local_transport(victim, rate="off", **policy) as transport:
        held = pool_against(transport.card, build_attack(method, {}), pool, None)
        run_attack(transport, method=method, budget=20, out=out, pool=held)
    return gmlaas.evaluate(out, victim)


@pytest.mark.parametrize("folder", ["victim", "link_victim"])
def test_test_items_of_the_victims_own_split_are_left_out(request, tmp_path, folder):
    victim = request.getfixturevalue(folder)
    assert scores_with("digits", "forms-real", victim, tmp_path / "same").left_out == 0

    data = stored_dataset(victim)
    data = replace(data, train=data.train[30:], test=torch.cat([data.train[:30], data.test]))
    save_model(tmp_path / "mine", gmlaas.load_model(victim), read_info(victim).notes, data.tensors())
    assert scores_with("digits", "forms-real", tmp_path / "mine", tmp_path / "other").left_out == 30


def test_test_graphs_with_a_shape_from_the_pool_are_left_out(graph_victim, tmp_path):
    data, pool = stored_dataset(graph_victim), load_dataset("digits:0,1", "graph")
    shared = torch.isin(shapes(data.graph.take(data.test)), shapes(pool.graph))
    assert 30 < scores_with("digits:0,1", "knockoff", graph_victim, tmp_path).left_out == shared.sum()


@pytest.mark.parametrize("folder", ["victim", "link_victim"])
def test_a_server_without_ids_does_not_make_its_own_data_foreign(request, tmp_path, folder):
    victim = request.getfixturevalue(folder)
    with pytest.raises(gmlaas.GmlaasError, match=r"may be the data that .* was trained on"):
        scores_with("digits", "knockoff", victim, tmp_path, node_ids=False)
    assert scores_with("digits", "forms-real", victim, tmp_path, node_ids=False).left_out == 0


def shared_test_items(data, x):
    """How many test items have all their nodes among the rows of `x`."""
    rows = {row.numpy().tobytes() for row in x}
    known = torch.tensor([row.numpy().tobytes() in rows for row in data.x])
    return int((known[data.test] if data.pairs is None else known[data.pairs[:, data.test]].all(0)).sum())


@pytest.mark.parametrize("folder", ["victim", "link_victim"])
def test_a_part_of_the_victims_graph_is_cut_or_left_out(request, tmp_path, folder):
    victim = request.getfixturevalue(folder)
    data = stored_dataset(victim)
    edges = subgraph(torch.arange(600), data.edge_index)[0]
    np.savez(part := tmp_path / "part.npz", x=data.x[:600].numpy(), edge_index=edges.numpy())
    shared = shared_test_items(data, data.x[:600])
    assert 30 < shared == scores_with(part, "knockoff", victim, tmp_path / "uncut").left_out

    pool = pool_for(victim, build_attack("knockoff", {}), str(part))
    assert len(pool.x) > 30 and not shared_test_items(data, pool.x)
    with local_transport(victim, rate="off") as transport:
        run = run_attack(transport, method="knockoff", budget=40, out=tmp_path / "cut", pool=pool)
    assert run.status == "finished"


def test_graphs_without_features_of_their_own_share_no_nodes():
    data = load_dataset("digits")
    first, second = (data.with_fields(x=torch.ones(nodes, 1)) for nodes in (len(data.x), 2000))
    assert not are_held(first, first.test, node_keys(second)).any()
    assert are_held(first, first.test, node_keys(first)).all()
