"""nodes.csv and edges.csv as people save them."""

import re

import polars as pl
import pytest
import torch

from gmlaas import GmlaasError
from gmlaas_shared.datasets import load_dataset, revision
from gmlaas_shared.datasets.owner_tables import read_predictions, with_class_order, with_split

NODES = """\
id,label,split,age,score
007,cat,train,1,0.5
7,dog,train,2,-1.25
NA,cat,val,3,0
b,dog,test,4,0.001
c,,,5,2
"""
EDGES = "source,target\n007,7\n7,NA\nNA,b\n"
X = torch.tensor([[1, 0.5], [2, -1.25], [3, 0], [4, 0.001], [5, 2]])
EDGE_INDEX = [[0, 1, 1, 2, 2, 3], [1, 0, 2, 1, 3, 2]]


@pytest.fixture
def load(tmp_path):
    def load(nodes=NODES, edges=EDGES, task=None, options=None, graphs=None):
        files = {"nodes.csv": nodes, "edges.csv": edges, "dataset.toml": options, "graphs.csv": graphs}
        for name, text in files.items():
            if text is not None:
                (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_dataset(tmp_path, task)

    return load


def assert_clean(data):
    assert data.x.equal(X) and data.edge_index.tolist() == EDGE_INDEX
    assert (data.ids, data.class_names) == (("007", "7", "NA", "b", "c"), ("cat", "dog"))
    assert (data.classes, data.y.tolist()) == (2, [0, 1, 0, 1, -1])
    assert split(data) == [[0, 1], [2], [3]]


def split(data):
    return [rows.tolist() for rows in (data.train, data.val, data.test)]


def header(change):
    return lambda text: change(text.partition("\n")[0]) + "\n" + text.partition("\n")[2]


def indexed(name):
    return lambda text: "".join(
        f"{row - 1 if row else name},{line}\n" for row, line in enumerate(text.splitlines())
    )


SAVED = {
    "clean": str,
    "bom": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "semicolons": lambda text: text.replace(",", ";"),
    "decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "quoted decimal commas": lambda text: re.sub(r"(-?\d+)\.(\d+)", r'"\1,\2"', text),
    "tabs": lambda text: text.replace(",", "\t"),
    "header case": header(str.upper),
    "header spaces": header(lambda line: " " + line.replace(",", " , ").replace("id", "Node ID")),
    "spaces": lambda text: text.replace(",", " , "),
    "quotes": lambda text: re.sub(r"[^,\n]+", r'"\g<0>"', text),
    "blank rows": lambda text: "\n" + text.replace("\n", "\n\n,\n  \n"),
    "title": lambda text: "Graph\n# made on Monday, by hand\n" + text,
    "excel's sep": lambda text: "sep=;\n" + text.replace(",", ";"),
    "trailing commas": lambda text: text.replace("\n", ",,\n"),
    "no last newline": str.rstrip,
    "pandas index": indexed(""),
    "pandas index, read and saved again": indexed("Unnamed: 0"),
}


@pytest.mark.parametrize("saved", SAVED)
def test_however_the_files_are_saved_the_graph_is_the_same(load, saved):
    assert_clean(load(SAVED[saved](NODES), SAVED[saved](EDGES)))


@pytest.mark.parametrize("more", ["7,007\nNA,7\nb,NA\n", "b,NA\n", "007,7\n007,7\n"])
def test_edges_in_both_directions_or_repeated_count_once(load, more):
    assert_clean(load(edges=EDGES + more))


def test_added_reverse_edges_are_pointed_out_and_a_directed_graph_stays_directed(load, caplog):
    load(edges=EDGES + "7,007\nNA,7\nb,NA\n")
    assert not caplog.text
    load()
    assert "added the reverse of 3 edges" in caplog.text
    assert load(options="directed = true").edge_index.tolist() == [[0, 1, 2], [1, 2, 3]]


def test_edge_weights_are_said_to_be_unread(load, caplog):
    assert_clean(load(edges="weight,to,from\n2,007,7\n0.5,7,NA\n1,NA,b\n"))
    assert "'weight' not read" in caplog.text


@pytest.mark.parametrize("zero", ["0", "0.0", "-0", "0e0", '"0,0"'])
def test_a_row_of_weight_zero_is_no_edge(load, caplog, zero):
    edges = f"source,target,Weight\n007,7,2\nb,c,{zero}\n7,NA,-1\nNA,b,\n"
    assert_clean(load(edges=edges))
    assert "left out 1 edges whose 'Weight' is 0" in caplog.text
    assert load(edges=edges, options='ignore = ["Weight"]').edge_index.shape[1] == 8
    with pytest.raises(GmlaasError, match="row 6, column 'target': unknown node"):
        load(edges=edges + "b,z,1\n")


def test_weights_that_are_all_zero_were_never_filled_in(load):
    assert_clean(load(edges="source,target,weight\n007,7,0\n7,NA,0\nNA,b,0\n"))


def animals(extra, rows=90):
    """Three classes, a noisy feature, and the columns that `extra` makes of a row's number and class."""
    records = [{"id": n, "label": n % 3, "size": n * n % 7, **extra(n, n % 3)} for n in range(rows)]
    return {"nodes": pl.DataFrame(records).write_csv(), "edges": "source,target\n0,1\n"}


@pytest.mark.parametrize(
    ("extra", "named"),
    [
        (lambda n, label: {"kind": 10 - label}, '"kind"'),
        (lambda n, label: {"cat": label == 0, "dog": label == 1}, '"cat", "dog"'),
        (lambda n, label: {"both": f"[{n % 2}, {label}]"}, "feature 2"),
    ],
)
def test_a_copy_of_the_label_is_refused_until_it_is_listed(load, extra, named):
    with pytest.raises(GmlaasError, match=f"the label can be read off {named}"):
        load(**animals(extra))
    assert load(**animals(extra), options='features = ["*"]').x.shape[1] > 1


@pytest.mark.parametrize(
    "files",
    [
        animals(lambda n, label: {"feathers": label == 0}),
        animals(lambda n, label: {"strong": label + (n == 5000)}, rows=12_000),
        animals(lambda n, label: {"chance": label}, rows=9),
    ],
    ids=["marks one class", "has an exception", "too few rows to tell"],
)
def test_a_feature_that_is_only_good_is_kept(load, files):
    assert load(**files).x.shape[1] == 2


def test_parquet_with_typed_columns_and_a_list_of_features(tmp_path):
    nodes = pl.read_csv(NODES.encode(), schema_overrides={"id": pl.String, "label": pl.Categorical})
    pl.read_csv(EDGES.encode(), infer_schema=False).write_parquet(tmp_path / "edges.parquet")
    for frame in (nodes, nodes.select("id", "label", "split", x=pl.concat_list("age", "score"))):
        frame.with_row_index("__index_level_0__").write_parquet(tmp_path / "nodes.parquet")
        assert_clean(load_dataset(tmp_path))
    nodes.with_columns(age=pl.Series([1, 2, None, 4, 5])).write_parquet(tmp_path / "nodes.parquet")
    with pytest.raises(GmlaasError, match=r"nodes\.parquet, row 3, column 'age': this is empty"):
        load_dataset(tmp_path)
    (tmp_path / "nodes.parquet").write_text(NODES)
    with pytest.raises(GmlaasError, match="not a Parquet file"):
        load_dataset(tmp_path)


def test_masks_and_lists_as_dgl_writes_them(load):
    nodes = "node_id,label,train_mask,val_mask,test_mask,feat\n" + "".join(
        f'{name},{label},{part == "train"},{part == "val"},{part == "test"},"{age}, {score}"\n'
        for name, label, part, age, score in (line.split(",") for line in NODES.splitlines()[1:])
    )
    assert_clean(load(nodes, EDGES.replace("source,target", "src_id,dst_id")))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("\nb,", "\n\n\n7,", "nodes.csv, row 7, column 'id': duplicate id '7', first seen in row 3"),
        ("\nb,", "\n,", "nodes.csv, row 5, column 'id': this is empty"),
        ("NA,b\n", "\nNA,z\n", "edges.csv, row 5, column 'target': unknown node 'z'"),
        ("007,7", "007,B", "row 2, column 'target': unknown node 'B' (names are matched as text, and"),
        (",3,0", ",old,0", "nodes.csv, row 4, column 'age': 'old' is not a number"),
        (",3,0", ",,0", "nodes.csv, row 4, column 'age': this is empty"),
        (",3,0", ",3", "nodes.csv, row 4, column 'score': this is empty"),
        (",3,0", ",3,NaN", "nodes.csv, row 4, column 'score': nan is not a number"),
        (",3,0", ",3,-inf", "nodes.csv, row 4, column 'score': -inf is infinite"),
        (",3,0", ",3,1e60", "nodes.csv, row 4, column 'score': inf is infinite, or too large"),
        (",3,0", ',3,"1,000"', "nodes.csv, row 4, column 'score': '1,000' is not a number"),
        (",3,0", ",3,0,5", "nodes.csv, row 4, column 6: '5' has no header above it"),
        ("NA,cat", 'NA,"cat', "nodes.csv, row 4: a quote is unmatched"),
        (",val,", ",hold,", "nodes.csv, row 4, column 'split': 'hold' is not train, val, test or empty"),
        ("c,,,5", "Total,,,5", "nodes.csv, row 6, column 'id': 'Total' looks like a row of totals"),
        ("age,", "score,", "nodes.csv: two columns are called 'score'"),
        ("age,", "class,", "both 'label' and 'class' could be the label"),
        ("age,", "label_code,", "column 'label_code': this looks like an id, a label or a split"),
        ("age,", "authorID,", "column 'authorID': this looks like an id"),
        ("age,", "index,", "column 'index': this looks like an id"),
        ("age,", "is_train,", "column 'is_train': this looks like an id"),
        ("label,split,age", "y,split,x", "column 'y': beside x, this may be a coordinate or the label"),
        ("id,", "name,", "nodes.csv has no column 'id'"),
        ("source,target\n", "", "edges.csv has no column 'source': its header is '007', '7'"),
    ],
)
def test_a_fault_is_named_with_its_place(load, old, new, cause):
    with pytest.raises(GmlaasError, match=re.escape(cause)):
        load(NODES.replace(old, new), EDGES.replace(old, new))


def test_accents_match_however_they_are_encoded_and_look_alike_classes_are_pointed_out(load, caplog):
    data = load(NODES.replace("b,dog", "e\u0301,Dog"), EDGES.replace("NA,b", "NA,é"))
    assert data.edge_index.tolist() == EDGE_INDEX and "different classes: 'Dog', 'dog'" in caplog.text


def test_a_row_of_data_is_never_taken_for_the_header(load):
    nodes = ",f\nnode1,1\nnode2,2\nid_3,3\n"
    assert load(nodes, "source,target\nnode1,node2\n").ids == ("node1", "node2", "id_3")
    with pytest.raises(GmlaasError, match="starts with two nodes"):
        load(nodes, "node1,node2\nnode2,id_3\n")
    with pytest.raises(GmlaasError, match="has no column 'id'"):
        load("id_1,1\nid_2,2\nid_3,3\n", "source,target\nid_2,id_3\n")


def test_rows_are_numbered_from_the_top_of_the_file(load):
    with pytest.raises(GmlaasError, match="row 6, column 'age'"):
        load("My nodes\r\n\r\n" + NODES.replace(",3,", ",x,"))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_other_encodings_are_refused(load, encoding):
    with pytest.raises(GmlaasError, match=r"nodes\.csv.* not UTF-8"):
        load(NODES.replace("dog", "dög" if encoding == "cp1252" else "dog").encode(encoding))


def test_a_number_that_may_have_thousands_has_to_be_explained(load):
    nodes = "id;size\n007;1.250\n7;3\nNA;4\nb;5\n"
    with pytest.raises(GmlaasError, match=r"row 2, column 'size': '1\.250' may have decimals or thousands"):
        load(nodes)
    assert load(nodes, options='decimal = "."').x[0].item() == 1.25
    with pytest.raises(GmlaasError, match=r"row 2, column 'size': '1\.250' is not a number"):
        load(nodes.replace(";3", ";0,5"), options="")


def test_options_name_the_columns(load):
    nodes = NODES.replace("id,label,split,age", "paper,Genre,stage,class_size").replace(
        "score", "score,title"
    )
    roles = 'id = "paper"\nlabel = "genre"\nsplit = "stage"\nsource = "a"\ntarget = "b"\n'
    edges = EDGES.replace("source,target", "a,b")
    assert_clean(load(nodes, edges, options=roles + 'features = ["class_size", "s*"]'))
    assert load(options='ignore = ["a*"]').x.equal(X[:, 1:])
    for options, cause in {
        'label = "genre"': "no column 'genre'",
        'split = "stage"': "no column 'stage'",
        'features = ["l*"]': "no such column is free",
        "direct = true": "direct: unknown name",
        "directed": "not TOML",
    }.items():
        with pytest.raises(GmlaasError, match=cause):
            load(options=options)


def labelled(*labels):
    return "id,label,f\n" + "".join(
        f"{row},{label},1\n" for row, label in enumerate(labels)
    ), "u,v\n0,1\n1,0\n"


@pytest.mark.parametrize(
    ("labels", "options", "names", "y"),
    [
        (["10.0", "9.0", "", "10"], None, ("9", "10"), [1, 0, -1, 1]),
        (["1", "-1", "1"], None, ("-1", "1"), [1, 0, 1]),
        (["0", "-1", "1", "2"], None, ("0", "1", "2"), [0, -1, 1, 2]),
        (["0", "-1", "1"], "missing = [-1]", ("0", "1"), [0, -1, 1]),
        (["EU", "NA", "AS"], None, ("AS", "EU"), [1, -1, 0]),
        (["EU", "NA", "AS"], "missing = []", ("AS", "EU", "NA"), [1, 2, 0]),
        *(
            (["2", word, "1"], None, ("1", "2"), [1, -1, 0])
            for word in ("unknown", "[UNK]", "Unlabeled", "no_label", "Not Available", "n.a.", "??")
        ),
        (["2", "unknown", "1"], "missing = []", ("1", "2", "unknown"), [1, 2, 0]),
        (["2", "other", "1"], 'missing = ["other"]', ("1", "2"), [1, -1, 0]),
        (["unknown virus", "Na+", "+"], None, ("+", "Na+", "unknown virus"), [2, 1, 0]),
    ],
)
def test_labels(load, caplog, labels, options, names, y):
    data = load(*labelled(*labels), options=options)
    assert (data.class_names, data.y.tolist()) == (names, y)
    assert sorted(torch.cat([data.train, data.val, data.test]).tolist()) == [
        i for i, c in enumerate(y) if c >= 0
    ]
    assert ("as no label" in caplog.text) == (options is None and -1 in y and "" not in labels)


@pytest.mark.parametrize(
    ("labels", "cause"), [((-1, 0, 1), "may be a class or no label"), (range(30), "are not classes")]
)
def test_doubtful_labels_are_refused(load, labels, cause):
    with pytest.raises(GmlaasError, match=cause):
        load(*labelled(*labels))


def test_listed_non_edges_do_not_become_links(load):
    nodes = "id,f\n" + "".join(f"{node},1\n" for node in range(20))
    edges = "source,target,label\n" + "".join(f"{node},{node + 1},{node % 2}\n" for node in range(19))
    with pytest.raises(GmlaasError, match="column 'label': this seems to mark non-edges"):
        load(nodes, edges, task="link")
    assert load(nodes, edges, task="link", options='ignore = ["label"]').y.sum() == 19


def test_a_placeholder_that_missing_leaves_out_is_pointed_out(load, caplog):
    assert load(*labelled("a", "x", "Unknown"), options='missing = ["x"]').class_names == ("Unknown", "a")
    assert "read 'Unknown' as a class" in caplog.text


def test_a_feature_that_is_the_row_number_is_pointed_out(load, caplog):
    rows = "".join(f"{row},{'abc'[row % 3]},{row + 1},{row % 2}\n" for row in range(60))
    load("id,label,n,f\n" + rows, "u,v\n0,1\n1,0\n")
    assert re.findall(r"'(\w+)': this feature (\w+)", caplog.text) == [("n", "counts")]


def test_a_split_without_val_rows_takes_them_from_train(load):
    data = load(NODES.replace(",val,", ",Train,").replace("c,,,", "c,,test,"))
    assert sorted(split(data)[0] + split(data)[1]) == [0, 1, 2] and len(data.val) == 1
    assert data.test.tolist() == [3]


RING = "source,target,split\n" + "".join(
    f"{node},{(node + 1) % 12},{({0: 'test', 1: 'val'}).get(node, '')}\n" for node in range(12)
)
BARE = "id\n" + "".join(f"{node}\n" for node in range(12))


def test_links_need_no_labels_or_features_and_keep_their_own_split(load):
    data = load(BARE, RING, "link")
    held = [data.pairs[:, rows[data.y[rows] == 1]].T.tolist() for rows in (data.test, data.val)]
    assert held == [[[0, 1]], [[1, 2]]] and data.edge_index.shape[1] == 20
    assert data.x[:4].argmax(1).tolist() == [2, 0, 2, 3], "degrees must not count held-out edges"
    with pytest.raises(GmlaasError, match="row 14, column 'split': this differs from row 2"):
        load(BARE, RING + "1,0,train\n", "link")
    with pytest.raises(GmlaasError, match="has no labels"):
        load(BARE, RING).require_splits()


def test_the_link_task_leaves_labels_and_split_out_of_the_features(load):
    assert load(task="link").x.equal(X)


ATOMS = "graph,id,label,f\nm2,a,toxic,1\nm1,a,safe,2\nm2,b,,3\nm1,b,safe,4\nm3,a,safe,5\nm4,a,,6\n"
BONDS = "graph,source,target\nm2,a,b\nm1,b,a\n"


def test_graphs_in_any_order_with_labels_on_their_nodes_or_in_a_table(load):
    unlabelled = re.sub(r",(label|toxic|safe|),(?=\w$)", ",", ATOMS, flags=re.MULTILINE)
    table = "id,label,split\nm1,safe,val\nm4,,\nm2,toxic,test\nm3,safe,train\n"
    for data in (load(ATOMS, BONDS), load(unlabelled, BONDS, graphs=table)):
        assert (data.task, data.ids, data.y.tolist()) == ("graph", ("m2", "m1", "m3", "m4"), [1, 0, 0, -1])
        assert (data.x[:, 0].tolist(), data.batch.tolist()) == ([1, 3, 2, 4, 5, 6], [0, 0, 1, 1, 2, 3])
        assert data.edge_index.tolist() == [[0, 1, 2, 3], [1, 0, 3, 2]]
        assert sorted(torch.cat([data.train, data.val, data.test]).tolist()) == [0, 1, 2]
    assert split(data) == [[2], [1], [0]]
    with pytest.raises(GmlaasError, match="column 'label': this looks like"):
        load(ATOMS, BONDS)


@pytest.mark.parametrize(
    ("nodes", "edges", "cause"),
    [
        (ATOMS.replace("m1,b,safe", "m1,b,toxic"), BONDS, "row 5, column 'label': this differs from row 3"),
        (
            ATOMS,
            "source,target\na,b\n",
            "row 3, column 'id': duplicate id 'a'.*give edges.csv a graph column",
        ),
        (
            "graph,id\n1,a\n2,b\n",
            "source,target\na,b\n",
            "row 2, column 'target': this edge joins two graphs",
        ),
        (NODES, EDGES, "has no column 'graph'"),
    ],
)
def test_faults_in_graphs(load, nodes, edges, cause):
    with pytest.raises(GmlaasError, match=cause):
        load(nodes, edges, "graph")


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


def test_an_owners_class_order_split_and_predictions(load, tmp_path):
    data, file = with_class_order(load(), ["dog", "bird", "cat"]), tmp_path / "own.csv"
    assert (data.classes, data.y.tolist()) == (3, [2, 0, 2, 0, -1])
    with pytest.raises(GmlaasError, match="each class"):
        with_class_order(data, ["dog", "cat"])

    file.write_text("ID;Split\nb;train\n007;test\n7;val\n")
    assert split(with_split(data, file)) == [[3], [1], [0]]

    for text in ("id,label\nc,cat\n7,dog\n", "id,label,cat,bird,dog\nc,dog,2,0,1\n7,dog,1,0,3\n"):
        file.write_text(text)
        batch, scores = read_predictions(file, data)
        assert (batch.rows.tolist(), batch.labels.tolist()) == ([4, 1], [2, 0])
    assert scores.tolist() == [[1, 0, 2], [3, 0, 1]]
    file.write_text("id,prediction\n7,fox\n")
    with pytest.raises(GmlaasError, match="row 2, column 'prediction': unknown class 'fox'"):
        read_predictions(file, data)


def test_an_owners_split_and_predictions_of_links(load, tmp_path):
    data, file = load(BARE, RING, "link"), tmp_path / "own.csv"
    file.write_text("source,target,split\n5,4,test\n7,8,val\n")
    assert data.pairs[:, with_split(data, file).test[0]].tolist() == [4, 5]
    file.write_text("source,target,split\n5,9,test\n")
    with pytest.raises(GmlaasError, match=r"row 2.* not an edge"):
        with_split(data, file)
    file.write_text("source,target,score\n5,9,0.4\n1,0,0.9\n")
    batch, _ = read_predictions(file, data)
    assert (batch.graph.pairs.tolist(), batch.labels.tolist()) == ([[5, 1], [9, 0]], [0, 1])


def test_naming_one_file_points_to_its_folder(tmp_path):
    (tmp_path / "nodes.csv").write_text("id,label,a\n1,x,0\n")
    (tmp_path / "edges.csv").write_text("source,target\n1,1\n")
    with pytest.raises(GmlaasError, match="name its folder"):
        load_dataset(tmp_path / "nodes.csv")
