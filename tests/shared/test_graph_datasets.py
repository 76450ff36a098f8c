import pytest
import torch
from sklearn.datasets import load_digits

from gmlaas import GmlaasError
from gmlaas_shared.datasets import load_dataset
from gmlaas_shared.datasets.wholegraphs import degree_features


@pytest.fixture(scope="module")
def digits():
    return load_dataset("digits", "graph")


def test_a_digit_is_the_graph_of_its_touching_inked_pixels(digits):
    one, image = digits.graph.take(torch.tensor([17])), torch.tensor(load_digits().images[17]).float() / 16
    places = torch.stack([one.x[:, :8].argmax(1), one.x[:, 8:16].argmax(1)], dim=1)
    assert places.equal((image >= 0.5).nonzero()) and one.x[:, 16].equal(image[image >= 0.5])
    touching = (places[:, None] - places).abs().amax(2) == 1
    assert sorted(one.edge_index.T.tolist()) == touching.nonzero().tolist()


def test_folds_are_stratified_and_test_every_graph_once(digits):
    folds = [load_dataset("digits", "graph", fold) for fold in range(10)]
    assert folds[0].test.equal(digits.test) and folds[9].val.equal(digits.test)
    assert torch.cat([data.test for data in folds]).sort().values.equal(torch.arange(1797))
    for data in folds:
        assert torch.cat([data.train, data.val, data.test]).sort().values.equal(torch.arange(1797))
        for rows in (data.val, data.test):
            assert (data.y[rows].bincount() - data.y.bincount() / 10).abs().max() < 1


def test_a_class_subset_is_renumbered_and_keeps_the_split():
    whole, subset = (load_dataset(name, "graph", fold=3) for name in ("digits", "digits:7,2"))
    assert (subset.name, subset.classes) == ("digits:7,2", 2)
    for part in ("train", "val", "test"):
        rows = getattr(whole, part)
        expected = whole.select(rows[torch.isin(whole.y[rows], torch.tensor([7, 2]))])
        actual = subset.select(getattr(subset, part))
        assert torch.tensor([7, 2])[actual.labels].equal(expected.labels)
        assert all(
            actual.graph.arrays()[name].equal(tensor) for name, tensor in expected.graph.arrays().items()
        )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("digits", "graph", 10), "fold must be from 0 to 9, not 10"),
        (("digits", "link", 0), "folds are for the graph task"),
        (("digits:0,1",), "class subsets are for the graph task"),
        *[((f"digits:{bad}", "graph"), "two or more different") for bad in ("", "3", "1,1", "0,10", "a,b")],
    ],
)
def test_refusals(arguments, cause):
    with pytest.raises(GmlaasError, match=cause):
        load_dataset(*arguments)


def test_graphs_without_features_get_their_degrees_in_half_octaves():
    degrees = torch.tensor([0, 1, 2, 3, 6, 7, 180, 181, 5000])
    targets = torch.repeat_interleave(degrees)
    x = degree_features(targets.expand(2, -1), len(degrees))
    assert x.nonzero()[:, 1].tolist() == [0, 2, 3, 4, 5, 6, 14, 15, 15]


def test_a_tu_set_loads_from_its_own_layout(tmp_path, monkeypatch):
    # A path of three nodes, then an edge beside a node that has none.
    files = {"A": "1,2 2,1 2,3 3,2 4,5 5,4", "graph_indicator": "1 1 1 2 2 2", "graph_labels": "1 -1"}
    (raw := tmp_path / "IMDB-BINARY/raw").mkdir(parents=True)
    for name, rows in files.items():
        (raw / f"IMDB-BINARY_{name}.txt").write_text(rows.replace(" ", "\n") + "\n")
    monkeypatch.setenv("GMLAAS_DATA", str(tmp_path))
    data = load_dataset("imdb-binary")
    assert (data.task, data.y.tolist(), data.batch.tolist()) == ("graph", [1, 0], [0, 0, 0, 1, 1, 1])
    assert data.x.argmax(1).tolist() == [2, 3, 2, 2, 2, 0]
    with pytest.raises(GmlaasError, match="for the graph task, not the node task"):
        load_dataset("IMDB-BINARY", "node")


@pytest.mark.real_data
@pytest.mark.parametrize(
    ("name", "shape", "classes", "split"),
    [("MUTAG", (3371, 7), 2, (150, 19, 19)), ("ENZYMES", (19580, 3), 6, (480, 60, 60))],
)
def test_named_graph_datasets(name, shape, classes, split):
    data = load_dataset(name)
    assert (data.x.shape, data.classes) == (shape, classes)
    assert (len(data.train), len(data.val), len(data.test)) == split
