"""Tables under other names, in other files, and folders that hold no dataset as they are."""

import bz2
import gzip
import json
import lzma
import re
import zipfile

import numpy as np
import pytest
from tests.shared.tables.sample import EDGES, NODES, assert_clean

from gmlaas import GmlaasError
from gmlaas_shared.datasets import load_dataset, revision


def test_the_folder_is_only_read_and_its_revision_follows_its_files(load, tmp_path):
    load()
    before = revision(tmp_path)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["edges.csv", "nodes.csv"]
    load(options="directed = true")
    assert revision(tmp_path) not in (before, revision("digits"))
    (tmp_path / "edges.csv").rename(tmp_path / "nodes.parquet")
    with pytest.raises(GmlaasError, match=r"both nodes\.csv and nodes\.parquet"):
        load_dataset(tmp_path)
    (tmp_path / "nodes.parquet").unlink()
    with pytest.raises(GmlaasError, match=r"no edges\.csv"):
        load_dataset(tmp_path)


def test_naming_one_file_points_to_its_folder(tmp_path):
    (tmp_path / "nodes.csv").write_text("id,label,a\n1,x,0\n")
    (tmp_path / "edges.csv").write_text("source,target\n1,1\n")
    with pytest.raises(GmlaasError, match="name its folder"):
        load_dataset(tmp_path / "nodes.csv")


def write(folder, files):
    for name, text in files.items():
        (folder / name).write_text(text, "utf-8")


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zip"])
def test_compressed_tables(tmp_path, suffix):
    for name, text in {"nodes.csv": NODES, "edges.csv": EDGES}.items():
        file = tmp_path / f"{name}.{suffix}"
        if suffix == "zip":
            with zipfile.ZipFile(file, "w") as archive:
                archive.writestr(name, text)
        else:
            file.write_bytes({"gz": gzip, "bz2": bz2, "xz": lzma}[suffix].compress(text.encode()))
    assert_clean(load_dataset(tmp_path))
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(GmlaasError, match="cut short"):
        load_dataset(tmp_path)


LINKS = "10 11\n11 12\n"
ROWS = [[1, 0, 1], [0, 1, 0], [0, 0, 1]]
LAYOUTS = {
    "no headers": {"a.content": "10\t1\t0\t1\tash\n11\t0\t1\t0\telm\n12\t0\t0\t1\tash\n", "a.cites": LINKS},
    "labels apart": {
        "features.csv": "10,1,0,1\n11,0,1,0\n12,0,0,1\n",
        "classes.csv": "txId,class\n12,ash\n11,elm\n10,ash\n",
        "edgelist.txt": "# a comment\n" + LINKS.replace(" ", "  "),
    },
    "active features": {
        "a_target.csv": "id,target\n10,ash\n11,elm\n12,ash\n",
        "a_edges.csv": "one,other\n10,11\n11,12\n",
        "a_features.json": json.dumps({"12": [2], "10": [0, 2], "11": [1]}),
    },
    "one header twice": {
        "nodes.tsv": "node_id\tfeature\tlabel\n10\t1,0,1\tash\n11\t0,1,0\telm\n12\t0,0,1\tash\n",
        "edges.tsv": "node_id\tnode_id\n10\t11\n11\t12\n",
    },
    "a second id": {
        "nodes.csv": "id,a,b,c,label,new\n7,1,0,1,ash,0\n8,0,1,0,elm,1\n9,0,0,1,ash,2\n",
        "edges.csv": "from,to\n0,1\n1,2\n",
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_lines_that_an_error_prints_settle_it(tmp_path, layout):
    write(tmp_path, LAYOUTS[layout])
    with pytest.raises(GmlaasError) as error:
        load_dataset(tmp_path)
    write(tmp_path, {"dataset.toml": "\n".join(re.findall("`(.*?)`", str(error.value)))})
    data = load_dataset(tmp_path)
    assert (data.x.tolist(), data.y.tolist(), data.class_names) == (ROWS, [0, 1, 0], ("ash", "elm"))
    assert data.edge_index.tolist() == [[0, 1, 1, 2], [1, 0, 2, 1]]


def test_files_without_ids_are_joined_row_by_row(load, tmp_path):
    np.save(tmp_path / "x.npy", np.array(ROWS))
    write(tmp_path, {"y.txt": "ash\n\nelm\n"})
    options = 'join = ["x.npy", { file = "y.txt", header = false, by_row = true, label = 1 }]'
    data = load("id\nc\nb\na\n", "u,v\na,b\n", options=options)
    assert (data.x.tolist(), data.y.tolist()) == (ROWS, [0, -1, 1])
    before = revision(tmp_path)
    np.save(tmp_path / "x.npy", np.array(ROWS[:2]))
    assert revision(tmp_path) != before
    with pytest.raises(GmlaasError, match=r"x\.npy has 2 rows, but nodes\.csv has 3"):
        load_dataset(tmp_path)


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ("id,f\nb,1\na,old\n", "more.csv, row 3, column 'f': 'old' is not a number"),
        ("id,f\nb,1\n", "more.csv has no row for the node in row 2 of nodes.csv"),
        ("id,f\nz,1\n", "more.csv, row 2, column 'id': unknown node 'z', not in column 'id' of nodes.csv"),
        ("id,label\na,1\n", "more.csv have a column 'label'"),
        ("id,f\nb,1\na," + "x" * 999, "'" + "x" * 37 + "...' is not a number"),
    ],
)
def test_a_fault_in_a_joined_file_is_named_with_its_place(load, tmp_path, more, cause):
    write(tmp_path, {"more.csv": more})
    with pytest.raises(GmlaasError, match=re.escape(cause)):
        load("id,label\na,x\nb,y\n", "u,v\na,b\n", options='join = "more.csv"')


def test_a_file_that_may_have_the_features_is_pointed_out(load, tmp_path, caplog):
    write(tmp_path, {"features.json": '{"a": [1, 2], "b": [3, 4]}'})
    load("id,label\na,x\nb,y\n", "u,v\na,b\n")
    assert "'features.json' not read" in caplog.text and '`join = ["features.json"]`' in caplog.text


def test_a_path_that_exists_is_described(tmp_path):
    with pytest.raises(GmlaasError, match="is an empty folder"):
        load_dataset(tmp_path)
    (tmp_path / "graph.npz").touch()
    with pytest.raises(GmlaasError, match=r"holds 'graph\.npz'; name the dataset itself"):
        load_dataset(tmp_path)
    (tmp_path / "graph.bin").touch()
    with pytest.raises(GmlaasError, match=r"graph\.bin exists, but"):
        load_dataset(tmp_path / "graph.bin")


def test_a_name_that_the_locale_cannot_decode_can_be_stored(tmp_path, caplog):
    caplog.set_level("ERROR", "gmlaas_shared")  # xdist cannot report a note that holds such a name
    (folder := tmp_path / "caf\udce9").mkdir()
    write(folder, {"nodes.csv": NODES, "edges.csv": EDGES})
    assert load_dataset(folder).name == "caf\\xe9"
