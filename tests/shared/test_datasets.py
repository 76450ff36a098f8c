import numpy as np
import pytest
import torch

from gmlaas import GmlaasError
from gmlaas.trials.pools import pool_for
from gmlaas_attacker.attacks.active import Active
from gmlaas_shared.backbones import Network, Spec
from gmlaas_shared.datasets import load_dataset, stored_dataset


def as_set(pairs):
    return set(map(tuple, pairs.T.tolist()))


def test_digits_splits_10_10_80_whatever_the_seed(victim):
    torch.manual_seed(5)
    data = load_dataset("digits")
    assert [len(rows) for rows in (data.train, data.val, data.test)] == [180, 179, 1438]
    assert torch.cat([data.train, data.val, data.test]).sort().values.equal(torch.arange(1797))
    assert data.test.equal(stored_dataset(victim).test)


def test_held_out_links_are_not_in_the_graph_and_non_edges_are_real():
    every_edge, data = as_set(load_dataset("digits").edge_index), load_dataset("digits", "link")
    assert as_set(data.pairs[:, data.y == 1]) <= every_edge
    assert not as_set(data.pairs[:, data.y == 0]) & every_edge
    assert not as_set(data.pairs[:, torch.cat([data.val, data.test])]) & as_set(data.edge_index)
    assert data.y[data.test].double().mean() == 0.5


@pytest.mark.parametrize("arch", ["gcn", "gat", "sage"])
def test_sparse_features_give_the_same_logits_and_gradients(arch):
    torch.manual_seed(0)
    dense = load_dataset("digits")
    assert dense.sparse() is dense
    dense = dense.with_fields(x=dense.x * (torch.rand_like(dense.x) < 0.04))
    assert dense.sparse().x.is_sparse_csr
    model = Network(Spec(task="node", arch=arch, features=64, classes=10))
    logits = [data.select(data.val).logits(model) for data in (dense, dense.sparse())]
    torch.testing.assert_close(*logits)
    gradients = [torch.autograd.grad(each.square().mean(), list(model.parameters())) for each in logits]
    torch.testing.assert_close(*gradients)


def test_pools_hold_no_test_item(victim, link_victim):
    nodes, links = load_dataset("digits"), load_dataset("digits", "link")
    assert set(pool_for(victim, Active()).rows.tolist()) == set(range(1797)) - set(nodes.test.tolist())
    assert pool_for(victim, Active(), spare_val=True).rows.equal(nodes.train)
    assert not as_set(pool_for(link_victim, Active()).rows) & as_set(links.pairs[:, links.test])


def test_arxiv_loads_from_its_own_layout(tmp_path, monkeypatch):
    files = {
        "raw/node-feat": [[0.5, -1], [1, 2], [3, 4], [5, 6]],
        "raw/node-label": [0, 2, 1, 0],
        "raw/edge": [[0, 1], [3, 1]],
        "split/time/train": [0, 1],
        "split/time/valid": [2],
        "split/time/test": [3],
    }
    for name, values in files.items():
        path = tmp_path / "ogbn_arxiv" / f"{name}.csv.gz"
        path.parent.mkdir(parents=True, exist_ok=True)
        np.savetxt(path, values, "%g", ",")
    monkeypatch.setenv("GMLAAS_DATA", str(tmp_path))
    data = load_dataset("ogbn-arxiv")
    assert (data.x.tolist(), data.y.tolist(), data.classes) == (files["raw/node-feat"], [0, 2, 1, 0], 3)
    assert as_set(data.edge_index) == {(0, 1), (1, 0), (3, 1), (1, 3)}
    assert [rows.tolist() for rows in (data.train, data.val, data.test)] == [[0, 1], [2], [3]]

    (tmp_path / "ogbn_arxiv/raw/edge.csv.gz").unlink()
    with pytest.raises(GmlaasError, match=r"GMLAAS_DATA.*edge\.csv"):
        load_dataset("ogbn-arxiv")


@pytest.mark.real_data
@pytest.mark.parametrize(
    ("name", "shape", "classes", "split"),
    [
        ("cora", (2708, 1433), 7, (140, 500, 1000)),
        ("CiteSeer", (3327, 3703), 6, (120, 500, 1000)),
        ("Photo", (7650, 745), 8, (765, 765, 6120)),
        ("Wisconsin", (251, 1703), 5, (120, 80, 51)),
        ("Actor", (7600, 932), 5, (3648, 2432, 1520)),
    ],
)
def test_named_datasets(name, shape, classes, split):
    data = load_dataset(name)
    assert (data.x.shape, data.classes, (len(data.train), len(data.val), len(data.test))) == (
        shape,
        classes,
        split,
    )
