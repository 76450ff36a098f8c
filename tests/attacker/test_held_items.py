"""A pool that was not cut against the victim's folder must not raise the score."""

from dataclasses import replace

import pytest
import torch

import gmlaas
from gmlaas.hosting import local_transport
from gmlaas.pools import pool_against
from gmlaas_attacker.attacks import build_attack
from gmlaas_attacker.runner import run_attack
from gmlaas_shared.datasets import load_dataset, stored_dataset
from gmlaas_shared.datasets.foreign import shapes
from gmlaas_shared.modelfile import read_info, save_model


def scores_with(pool, method, victim, out):
    with local_transport(victim, rate="off") as transport:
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
    shared = torch.isin(shapes(data.graphs(data.test)), shapes(pool.graphs(torch.arange(len(pool.y)))))
    assert 30 < scores_with("digits:0,1", "knockoff", graph_victim, tmp_path).left_out == shared.sum()
