"""Datasets in .npz files and TU folders."""

import re

import numpy as np
import pytest
import torch
from scipy.sparse import csr_array
from torch_geometric.datasets import TUDataset

from gmlaas import GmlaasError
from gmlaas_shared.datasets import load_dataset

X = np.array([[1, 0], [0, 2.5], [3, 0], [0, 0], [1, 1]])
EDGES = np.array([[0, 1, 2], [1, 2, 3]])
Y = np.array([0, 1, 0, 1, -1])
MASKS = {"train_mask": np.arange(5) < 2, "val_mask": np.arange(5) == 2, "test_mask": np.arange(5) == 3}
PLAIN = {"x": X, "edge_index": EDGES, "y": Y, **MASKS}


def csr(prefix, matrix):
    return {
        prefix + part: getattr(csr_array(matrix), part) for part in ("data", "indices", "indptr", "shape")
    }


ADJACENCY = csr_array(([1, 1, 1], EDGES), (5, 5))
LAYOUTS = {
    "pyg": PLAIN,
    "edges in rows, labels in a column": PLAIN | {"edge_index": EDGES.T, "y": Y[:, None]},
    "one-hot labels": PLAIN | {"y": np.eye(3)[Y][:, :2]},
    "nan for no label": PLAIN | {"y": np.where(Y < 0, np.nan, Y)},
    "several splits": PLAIN | {name: np.stack([mask, ~mask], 1) for name, mask in MASKS.items()},
    "indices": {"x": X, "edge_index": EDGES, "y": Y, "idx_train": [1, 0], "valid_idx": [2], "test_idx": [3]},
    "heterophilous": {"node_features": X, "edges": EDGES.T, "node_labels": Y}
    | {f"{name}s": np.stack([mask, ~mask]) for name, mask in MASKS.items()},
    "gnn-benchmark": {**csr("adj_", ADJACENCY), **csr("attr_", X), "labels": Y, **MASKS},
    "gnn-benchmark, dotted": {
        **csr("adj_matrix.", ADJACENCY),
        **csr("attr_matrix.", X),
        "labels": Y,
        **MASKS,
    },
}


@pytest.fixture
def load(tmp_path):
    def load(arrays, task=None):
        np.savez(tmp_path / "mine.npz", **{name: a for name, a in arrays.items() if a is not None})
        return load_dataset(tmp_path / "mine.npz", task)

    return load


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_graph(load, layout):
    data = load(LAYOUTS[layout])
    assert (data.name, data.x.tolist(), data.y.tolist(), data.classes) == ("mine", X.tolist(), Y.tolist(), 2)
    assert data.edge_index.tolist() == [[0, 1, 1, 2, 2, 3], [1, 0, 2, 1, 3, 2]]
    assert [rows.tolist() for rows in (data.train, data.val, data.test)] == [[0, 1], [2], [3]]


def test_names_options_and_other_tasks(load, tmp_path):
    data = load(PLAIN | {"class_names": ["dog", "cat", "fox"], "node_names": list("abcde")})
    assert (data.class_names, data.ids, data.y.tolist()) == (
        ("dog", "cat", "fox"),
        tuple("abcde"),
        Y.tolist(),
    )
    assert load(PLAIN | {"y": [b"no", b"yes", b"no", b"yes", b""]}).y.tolist() == Y.tolist()
    assert load(PLAIN, "link").pairs.shape == (2, 6)
    (tmp_path / "mine.dataset.toml").write_text("directed = true")
    data = load({"x": X, "edge_index": [[3], [0]], "y": [1, 0, 1], "batch": [0, 1, 2, 0, 2]})
    assert (data.task, data.edge_index.tolist(), data.x[1].tolist()) == ("graph", [[1], [0]], [0, 0])


class Trap:
    def __reduce__(self):
        return pytest.fail, ("a pickle was loaded",)


def test_pickles_are_never_loaded(load, caplog):
    load(PLAIN | {"metadata": np.array([Trap()])})
    assert "'metadata' not read" in caplog.text
    with pytest.raises(GmlaasError, match="array 'y': it holds Python objects"):
        load(PLAIN | {"y": np.array([Trap()] * 5)})


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"x": None}, "has no array 'x' of features"),
        ({"x": np.where(X == 3, np.inf, X)}, "array 'x': at [2, 0] is inf"),
        ({"x": X.astype(str)}, "not numbers"),
        ({"edge_index": EDGES + 2}, "array 'edge_index': at [1, 2] is 5, not from 0 to 4"),
        ({"edge_index": np.eye(3)}, "not (2, edges)"),
        ({"edge_index": None, **csr("adj_", ADJACENCY), "adj_indices": [1, 2, 9]}, "not a CSR matrix"),
        ({"y": Y[:4]}, "array 'y': its shape is (4,), where 5 values are needed"),
        ({"y": np.full((5, 2), np.inf)}, "a label is infinite"),
        ({"labels": Y}, "has both 'y' and 'labels'"),
        ({"test_mask": np.arange(5) > 1}, "array 'test_mask': row 2 is in two parts"),
        ({"batch": [0, 0, 1, 1, 1]}, "edge 1 joins two graphs"),
        ({"ids": list("abcdb")}, "at [4] is an empty or duplicate id, 'b'"),
    ],
)
def test_a_fault_is_named_with_its_array(load, change, cause):
    with pytest.raises(GmlaasError, match=re.escape(cause)):
        load(PLAIN | change)


def test_a_cut_file_is_refused(load, tmp_path):
    load(PLAIN)
    (file := tmp_path / "mine.npz").write_bytes(file.read_bytes()[:300])
    with pytest.raises(GmlaasError, match="cut short"):
        load_dataset(file)


TU = {
    "A": "2, 1\n1, 2\n2, 3\n3, 2\n4, 5\n5, 4\n5, 5\n6, 7\n7, 6\n",
    "graph_indicator": "1\n1\n1\n2\n2\n3\n3\n",
    "graph_labels": "1\n-1\n0\n",
    "node_labels": "2\n4\n2\n2\n3\n4\n4\n",
    "node_attributes": "".join(f"{node}.5, -1\n" for node in range(7)),
}


def write_tu(folder, name="TOY", **changes):
    folder.mkdir(parents=True, exist_ok=True)
    for kind, text in (TU | changes).items():
        (folder / f"{name}_{kind}.txt").write_bytes(text.encode())
    return folder


@pytest.mark.parametrize("attributes", [False, True])
def test_a_tu_folder_is_read_as_pyg_reads_it_and_left_alone(tmp_path, attributes):
    folder = write_tu(tmp_path / "mine", A="\ufeff" + TU["A"].replace("\n", "\r\n\r\n"))
    if attributes:
        (folder / "dataset.toml").write_text("node_attributes = true")
    before = sorted(folder.rglob("*"))
    data = load_dataset(folder)
    assert sorted(folder.rglob("*")) == before
    assert (data.name, data.class_names, data.ids) == ("TOY", ("-1", "0", "1"), ("1", "2", "3"))
    write_tu(tmp_path / "TOY/raw")
    for row, graph in enumerate(TUDataset(tmp_path, "TOY", use_node_attr=attributes)):
        ours = data.graph.take(torch.tensor([row]))
        assert ours.x.equal(graph.x) and ours.edge_index.equal(graph.edge_index) and data.y[row] == graph.y
    subset = load_dataset(f"{tmp_path / 'TOY'}:2,0")
    assert (subset.class_names, subset.ids, subset.y.tolist()) == (("1", "-1"), ("1", "2"), [0, 1])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"A": "1, 2\n\n2, 8\n"}, "TOY_A.txt, row 3, column '2': 8 is an unknown node"),
        ({"A": "1, 2\n3, 4\n"}, "TOY_A.txt, row 2, column '2': 4 is a node of another graph"),
        ({"A": "1, 2\nx, 1\n"}, "TOY_A.txt, row 2, column '1': 'x' is not a number"),
        ({"graph_labels": "1\n0\n"}, "TOY_graph_labels.txt has 2 rows, but there are 3 graphs"),
        ({"node_labels": "0\n" * 6 + "1000000000\n"}, "row 7, column '1': 1000000000 would take over"),
    ],
)
def test_a_fault_in_a_tu_folder_is_named_with_its_place(tmp_path, change, cause):
    with pytest.raises(GmlaasError, match=re.escape(cause)):
        load_dataset(write_tu(tmp_path, **change))


WORDS = np.array(["0", "Unknown", "1", "1", "0"])


@pytest.mark.parametrize(
    "arrays",
    [{"y": WORDS}, {"y": np.array([0, 1, 2, 2, 0]), "class_names": np.array(["0", "Unknown", "1"])}],
    ids=["labels", "class names"],
)
def test_unknown_in_an_npz_file_is_no_label_unless_it_is_said_to_be_one(load, tmp_path, caplog, arrays):
    arrays = {"x": X, "edge_index": EDGES} | arrays
    data = load(arrays)
    assert (data.class_names, data.y.tolist()) == (("0", "1"), [0, -1, 1, 1, 0])
    assert "read 'Unknown' as no label" in caplog.text
    (tmp_path / "mine.dataset.toml").write_text("missing = []")
    assert set(load(arrays).class_names) == {"0", "1", "Unknown"}


def test_unknown_in_a_tu_folder_is_no_label_and_minus_one_is_a_class(tmp_path, caplog):
    data = load_dataset(write_tu(tmp_path, graph_labels="0\nunknown\n-1\n"))
    assert (data.class_names, data.y.tolist()) == (("-1", "0"), [1, -1, 0])
    assert "read 'unknown' as no label" in caplog.text


def test_an_edge_of_weight_zero_is_no_edge(load, tmp_path):
    weighted = PLAIN | {"edge_weight": np.array([0.5, 0, 2])}
    assert load(weighted).edge_index.tolist() == [[0, 1, 2, 3], [1, 0, 3, 2]]
    (tmp_path / "mine.dataset.toml").write_text('ignore = ["edge_weight"]')
    assert load(weighted).edge_index.shape[1] == 6


def test_a_copy_of_the_label_is_refused_until_the_features_are_listed(load, tmp_path):
    y = np.arange(60) % 2
    arrays = {"x": np.stack([np.arange(60) % 7, y], 1), "y": y, "edge_index": EDGES}
    with pytest.raises(GmlaasError, match="the label can be read off feature 1"):
        load(arrays)
    (tmp_path / "mine.dataset.toml").write_text('features = ["*"]')
    assert load(arrays).x.shape == (60, 2)


@pytest.mark.parametrize(
    "field", [{"edge_attr": np.ones((3, 2, 2))}, {"edge_type": [-1, 1, 1]}, {"edge_weight": [2, np.nan, 1]}]
)
def test_an_edge_field_that_does_not_fit_is_left_out_with_a_note(tmp_path, caplog, field):
    np.savez(tmp_path / "mine.npz", **PLAIN, **field)
    assert not load_dataset(tmp_path / "mine.npz").graph.edge_fields()
    assert re.search(f"left out .*'{min(field)}'", caplog.text)
