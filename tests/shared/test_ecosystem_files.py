"""Datasets as OGB, NetworkX and PyG write them."""

import gzip

import networkx as nx
import numpy as np
import pytest
import torch
from torch_geometric.data import Data, HeteroData, InMemoryDataset

import gmlaas
from gmlaas import GmlaasError
from gmlaas_shared.datasets import load_dataset
from gmlaas_shared.datasets.named import data_root

X = [[0.5, 1], [1.5, 0], [2.5, 1], [3.5, 0]]
PATH = [[0, 1, 1, 2, 2, 3], [1, 0, 2, 1, 3, 2]]


def write_ogb(folder, tables):
    for name, rows in tables.items():
        file = folder / f"{name if '/' in name else f'raw/{name}'}.csv.gz"
        file.parent.mkdir(parents=True, exist_ok=True)
        lines = (",".join(map(str, row if isinstance(row, list) else [row])) + "\n" for row in rows)
        file.write_bytes(gzip.compress("".join(lines).encode()))
    return folder


NODE_SET = {"edge": [[0, 1], [1, 2], [2, 3]], "num-node-list": [4], "num-edge-list": [3], "node-feat": X}
SPLIT = {"split/time/train": [0, 3], "split/time/valid": [1], "split/time/test": [2]}


def test_an_ogb_node_set_with_one_of_its_splits(tmp_path):
    write_ogb(tmp_path, NODE_SET | SPLIT | {"node-label": [0, 1, 1, "nan"]})
    for data in map(load_dataset, (tmp_path, tmp_path / "raw")):
        assert (data.x.tolist(), data.edge_index.tolist(), data.y.tolist()) == (X, PATH, [0, 1, 1, -1])
        assert [rows.tolist() for rows in (data.train, data.val, data.test)] == [[0], [1], [2]]
    write_ogb(tmp_path, {"split/other/train": [2], "split/other/valid": [1], "split/other/test": [0]})
    with pytest.raises(GmlaasError, match="has these splits: 'other', 'time'"):
        load_dataset(tmp_path)
    (tmp_path / "dataset.toml").write_text('split = "other"')
    assert load_dataset(tmp_path).test.tolist() == [0]


def test_a_large_ogb_set_in_npz_files(tmp_path):
    write_ogb(tmp_path, SPLIT)
    (raw := tmp_path / "raw").mkdir()
    np.savez(raw / "data.npz", edge_index=PATH, node_feat=X, num_nodes_list=[4], num_edges_list=[6])
    np.savez(raw / "node-label.npz", node_label=[[0.0], [1.0], [1.0], [np.nan]])
    data = load_dataset(tmp_path)
    assert (data.x.tolist(), data.edge_index.tolist(), data.y.tolist()) == (X, PATH, [0, 1, 1, -1])


def test_ogb_molecules_with_missing_labels(tmp_path):
    sizes = {"num-node-list": [2, 1, 2], "num-edge-list": [1, 0, 1]}
    atoms = {"node-feat": [[5, 0], [7, 1], [5, 0], [5, 2], [6, 0]], "edge": [[0, 1], [1, 0]]}
    labels = [[1, 1, ""], ["", 0, ""], [0, 1, ""]]
    data = load_dataset(write_ogb(tmp_path, sizes | atoms | {"edge-feat": [2, 0], "graph-label": labels}))
    assert (data.kind, data.y.nan_to_num(9).tolist()) == ("labels", [[1, 1, 9], [9, 0, 9], [0, 1, 9]])
    assert data.edge_index.tolist() == [[0, 1, 3, 4], [1, 0, 4, 3]]
    assert data.graph.edge_attr.tolist() == [[2], [2], [0], [0]]
    assert (data.categories, data.edge_categories) == ((8, 3), (3,))


def test_an_ogb_link_set_keeps_its_held_out_edges_out_of_the_graph(tmp_path):
    edges = [[node, node + 1] for node in range(9)]
    write_ogb(tmp_path, {"edge": edges, "num-node-list": [20], "num-edge-list": [9], "edge_weight": [2] * 9})
    (split := tmp_path / "split/time").mkdir(parents=True)
    for part, pairs in {"train": edges, "valid": [[12, 11]], "test": [[13, 14], [0, 1]]}.items():
        torch.save({"edge": np.array(pairs), "edge_neg": np.array([[0, 19]])}, split / f"{part}.pt")
    data = load_dataset(tmp_path)
    held = [data.pairs[:, rows[data.y[rows] == 1]].T.tolist() for rows in (data.val, data.test)]
    assert held == [[[11, 12]], [[13, 14]]] and data.graph.edge_weight.tolist() == [2] * 18


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"num-node-dict": ["paper"]}, "heterogeneous"),
        ({"num-edge-list": [2]}, "does not count the edges"),
        ({"num-edge-list": None}, "has no raw/num-edge-list"),
        ({"node-feat": ["a"]}, "not a table of numbers"),
    ],
)
def test_a_fault_in_an_ogb_folder_is_named(tmp_path, change, cause):
    with pytest.raises(GmlaasError, match=cause):
        load_dataset(write_ogb(tmp_path, {name: rows for name, rows in (NODE_SET | change).items() if rows}))


@pytest.mark.real_data
@pytest.mark.parametrize(
    ("name", "kind", "shape"),
    [
        ("ogbg_molesol", "values", (1128, 1)),
        ("ogbg_molbbbp", "classes", (2039,)),
        ("sider.npz", "labels", (1427, 27)),
    ],
)
def test_published_molecules(name, kind, shape):
    if not (data_root() / name).exists():
        pytest.skip(f"{name} is not under GMLAAS_DATA")
    data = load_dataset(data_root() / name)
    assert (data.kind, data.y.shape, len(data.categories), len(data.edge_categories)) == (kind, shape, 9, 3)


@pytest.mark.parametrize("file", ["grove.graphml", "grove.graphml.gz"])
def test_graphml_with_defaults_weights_and_direction(tmp_path, file):
    graph = nx.DiGraph(node_default={"wet": False})
    graph.add_node("a", label="ash", size=0.125, wet=True)
    graph.add_node("b", label="elm", size=2.0)
    graph.add_node("c", size=3.0)
    graph.add_weighted_edges_from([("c", "a", 0.5), ("a", "b", 2.0)])
    nx.write_graphml(graph, tmp_path / file)
    data = load_dataset(tmp_path / file)
    assert (data.name, data.ids, data.y.tolist()) == ("grove", ("a", "b", "c"), [0, 1, -1])
    assert data.x.tolist() == [[0.125, 1], [2, 0], [3, 0]]
    assert (data.edge_index.tolist(), data.graph.edge_weight.tolist()) == ([[0, 2], [1, 0]], [2, 0.5])
    (tmp_path / file).write_text("<graphml><graph>")
    with pytest.raises(GmlaasError, match=r"cannot be read as GraphML|cut short"):
        load_dataset(tmp_path / file)


def saved(tmp_path, content):
    torch.save(content, tmp_path / "mine.pt")
    return load_dataset(tmp_path / "mine.pt")


def collated(graphs):
    data, slices = InMemoryDataset.collate(graphs)
    return data.to_dict(), slices, Data


@pytest.mark.parametrize("form", [lambda data: data, Data.to_dict, lambda data: collated([data])])
def test_one_graph_saved_by_pyg(tmp_path, form):
    masks = {"train_mask": torch.arange(4) < 2, "val_mask": torch.arange(4) == 2}
    graph = Data(torch.tensor(X).to_sparse(), torch.tensor(PATH), y=torch.tensor([0, 1, 1, 0]), **masks)
    data = saved(tmp_path, form(graph))
    assert (data.x.tolist(), data.edge_index.tolist(), data.y.tolist()) == (X, PATH, [0, 1, 1, 0])
    assert [rows.tolist() for rows in (data.train, data.val, data.test)] == [[0, 1], [2], [3]]


@pytest.mark.parametrize("form", [list, InMemoryDataset.collate, collated])
def test_many_graphs_saved_by_pyg(tmp_path, form):
    def graphs(y):
        pair = torch.tensor([[0, 1], [1, 0]])
        return [
            Data(torch.full((3, 1), n / 2), pair, torch.full((2, 1), n + 0.5), y(n), name="m")
            for n in range(3)
        ]

    data = saved(tmp_path, form(graphs(lambda n: torch.tensor([[n / 4, 7]]))))
    assert (data.task, data.kind, data.y.tolist()) == ("graph", "values", [[0, 7], [0.25, 7], [0.5, 7]])
    assert data.edge_index.tolist() == [[0, 1, 3, 4, 6, 7], [1, 0, 4, 3, 7, 6]]
    assert data.graph.edge_attr[:, 0].tolist() == [0.5, 0.5, 1.5, 1.5, 2.5, 2.5]
    data = saved(tmp_path, form(graphs(lambda n: torch.tensor([0, 1, n]))))
    assert (data.task, data.y.tolist()) == ("node", [0, 1, 0, 0, 1, 1, 0, 1, 2])


def test_other_saved_objects_are_refused_and_never_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return exec, (f"open({str(tmp_path / 'ran')!r}, 'w')",)

    with pytest.raises(GmlaasError, match="no tensor 'edge_index'"):
        saved(tmp_path, Trap())
    assert not (tmp_path / "ran").exists()
    with pytest.raises(GmlaasError, match="heterogeneous"):
        saved(tmp_path, HeteroData(paper={"x": torch.ones(2, 1)}))


@pytest.mark.parametrize("y", [[[0.5], [np.nan], [2.5], [1.5]], [[1, 1], [0, np.nan], [0, 1], [1, 0]]])
def test_a_model_folder_gives_back_every_field_of_its_dataset(tmp_path, y):
    edges = {"edge_attr": [0, 1, 1, 2, 2, 0], "edge_weight": [2.0] * 6, "edge_type": [0, 0, 1, 1, 0, 0]}
    np.savez(file := tmp_path / "mine.npz", x=X, edge_index=PATH, y=y, **edges)
    kind = "values" if len(y[0]) == 1 else "labels"
    (tmp_path / "mine.dataset.toml").write_text(f'kind = "{kind}"\ncategories = [1]\nedge_categories = [0]')
    gmlaas.train(str(file), out=tmp_path / "model", epochs=1)
    given, stored = load_dataset(file), load_dataset(tmp_path / "model")
    assert (stored.kind, stored.schema, stored.categories) == (kind, given.schema, (0, 2))
    torch.testing.assert_close(stored.tensors(), given.tensors(), equal_nan=True)


@pytest.mark.parametrize("end", [[], [""]])
def test_a_blank_line_in_ogb_is_a_missing_label(tmp_path, end):
    data = load_dataset(write_ogb(tmp_path, NODE_SET | {"node-label": ["", 0, 1, "", *end]}))
    assert data.y.tolist() == [-1, 0, 1, -1]


def test_saved_fields_may_be_numpy_scalars_or_lists(tmp_path):
    graphs = [Data(X, torch.tensor(PATH), y=np.int64(n % 2), num_nodes=4) for n in range(4)]
    data = saved(tmp_path, graphs)
    assert (data.x.tolist(), data.y.tolist()) == (X * 4, [0, 1, 0, 1])
    with pytest.raises(GmlaasError, match="'x' is no array"):
        saved(tmp_path, Data([[1], [2, 3]], torch.tensor(PATH), num_nodes=4))


def test_the_split_of_each_saved_graph_counts_its_own_nodes(tmp_path):
    parts = {"train_idx": [0, 1], "val_idx": [2], "test_idx": [3]}
    data = saved(tmp_path, [Data(torch.tensor(X), torch.tensor(PATH), y=[0, 1, 0, 1], **parts)] * 2)
    assert [rows.tolist() for rows in (data.train, data.val, data.test)] == [[0, 1, 4, 5], [2, 6], [3, 7]]
