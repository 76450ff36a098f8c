"""Pools: the rule for features, and that none holds a test item."""

import numpy as np
import pytest
import torch

import gmlaas
from gmlaas import GmlaasError
from gmlaas.trials.hosting import local_transport
from gmlaas.trials.pools import pool_against, pool_for
from gmlaas_attacker.attacks import build_attack
from gmlaas_shared.datasets import stored_dataset
from gmlaas_shared.datasets.foreign import fit_features, shapes
from gmlaas_shared.graphs.tensors import Graph
from gmlaas_shared.models.folder import save_model

KNOCKOFF = build_attack("knockoff", {})


@pytest.fixture(scope="module")
def fold_three(models):
    gmlaas.train(out=models / "three", task="graph", fold=3, epochs=1, device="cpu")
    return models / "three"


@pytest.fixture(scope="module")
def card(fold_three):
    with local_transport(fold_three) as transport:
        return transport.card


@pytest.fixture(scope="module")
def relabelled(models, fold_three):
    """Another dataset with the same graphs, but other features."""
    data = stored_dataset(fold_three)
    wide = data.with_fields(x=torch.cat([data.x.flip(1), data.x], 1))
    save_model(models / "wide", gmlaas.load_model(fold_three), {"dataset": "wide"}, wide.tensors())
    return models / "wide"


def items(graphs):
    return {x.numpy().tobytes() for x in graphs.x.split(graphs.sizes.tolist())}


def test_features_fold_onto_the_cards_or_are_padded():
    assert fit_features(torch.eye(5), 3).equal(torch.eye(3)[[0, 1, 2, 0, 1]])
    assert fit_features(torch.tensor([[-2.0, -1.0]]), 3).tolist() == [[-2, -1, 0]]
    assert fit_features(torch.tensor([[-2.0, 1.0, -1.0]]), 2).tolist() == [[-1, 1]]


def test_a_shape_ignores_node_order_and_features_but_not_edges():
    def tree(*edges):
        one_way = torch.tensor(edges).T
        return Graph(torch.rand(4, 2), torch.cat([one_way, one_way.flip(0)], 1), batch=torch.zeros(4).long())

    trees = [tree((0, 1), (1, 2), (2, 3)), tree((2, 0), (0, 3), (3, 1)), tree((0, 1), (0, 2), (0, 3))]
    path, same, star = shapes(Graph.join(trees))
    assert path == same != star


@pytest.mark.parametrize("name", [None, "digits", "digits:1,7"])
@pytest.mark.parametrize("spare_val", [False, True])
def test_the_victims_own_dataset_is_cut_by_the_victims_fold(fold_three, name, spare_val):
    data, held = stored_dataset(fold_three), pool_for(fold_three, KNOCKOFF, name, spare_val=spare_val).graph
    assert held.rows > 100 and not items(held) & items(data.graph.take(data.test))
    assert bool(items(held) & items(data.graph.take(data.val))) != spare_val


def test_a_test_graph_is_left_out_of_another_dataset_that_has_it(fold_three, relabelled):
    data, pool = stored_dataset(fold_three), pool_for(fold_three, KNOCKOFF, relabelled)
    assert pool.x.shape[1] == data.x.shape[1] and pool.real == 0
    assert 1500 < len(pool.rows) == len(pool.classes) <= len(data.y) - len(data.test)
    assert not torch.isin(shapes(pool.graph), shapes(data.graph.take(data.test))).any()


def test_a_share_of_real_graphs_comes_first_and_without_labels(fold_three, relabelled):
    attack, data = build_attack("knockoff", {"real": 0.1}), stored_dataset(fold_three)
    pool, alone = pool_for(fold_three, attack, relabelled), pool_for(fold_three, attack)
    assert pool.real == len(alone.rows) == pytest.approx(0.1 * (len(data.y) - len(data.test)), abs=1)
    real = items(pool.graph.take(torch.arange(pool.real)))
    assert real == items(alone.graph) <= items(data.graph.take(torch.cat([data.train, data.val])))
    assert alone.classes is None and len(pool.classes[: pool.real].unique()) == 1
    assert pool.name == "wide and 10% of digits"


def test_a_served_models_folder_cuts_its_pool(card, fold_three):
    wanted = pool_for(fold_three, KNOCKOFF).x
    assert pool_against(card, KNOCKOFF, fold_three, None).x.equal(wanted)
    assert pool_against(card, KNOCKOFF, "digits", fold_three).x.equal(wanted)


def test_without_the_folder_another_dataset_comes_with_a_warning(card, relabelled, caplog):
    assert pool_against(card, KNOCKOFF, relabelled, None).x.shape[1] == card.features
    assert "without --victim" in caplog.text


def test_what_could_leak_or_is_the_wrong_folder_is_refused(card, victim, relabelled):
    with pytest.raises(GmlaasError, match="may be the data that three was trained on"):
        pool_against(card, KNOCKOFF, "digits", None)
    with pytest.raises(GmlaasError, match="real data comes from the model's folder"):
        pool_against(card, build_attack("knockoff", {"real": 0.1}), relabelled, None)
    with pytest.raises(GmlaasError, match="is not the folder of three"):
        pool_against(card, KNOCKOFF, relabelled, victim)
    with pytest.raises(GmlaasError, match="for graph models"):
        pool_for(victim, build_attack("knockoff", {"real": 0.1}))


def test_graphs_of_one_shape_are_told_apart_by_their_features(tmp_path):
    x = np.random.default_rng(0).normal(size=(40, 2, 3))
    x[0] = x[39, ::-1]  # a copy of a test graph, with its nodes in another order
    ids = np.arange(80)
    graphs = {"x": x.reshape(80, 3), "edge_index": np.array([ids, ids ^ 1]), "batch": ids // 2}
    masks = {"train_mask": ids[:40] < 25, "test_mask": ids[:40] >= 30}
    np.savez(tmp_path / "pairs.npz", **graphs, **masks, y=ids[:40] % 2)
    gmlaas.train(tmp_path / "pairs.npz", out=tmp_path / "m", epochs=1)
    assert len(pool_for(tmp_path / "m", build_attack("active", {})).rows) == 29
