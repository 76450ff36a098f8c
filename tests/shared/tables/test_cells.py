"""nodes.csv and edges.csv as people save them."""

import re

import polars as pl
import pytest
from tests.shared.tables.sample import EDGE_INDEX, EDGES, NODES, X, assert_clean, split

from gmlaas import GmlaasError
from gmlaas_shared.datasets import load_dataset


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


def test_accents_match_however_they_are_encoded(load):
    data = load(NODES.replace("b,dog", "e\u0301,dog"), EDGES.replace("NA,b", "NA,é"))
    assert data.edge_index.tolist() == EDGE_INDEX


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


def test_a_feature_that_is_the_row_number_is_pointed_out(load, caplog):
    rows = "".join(f"{row},{'abc'[row % 3]},{row + 1},{row % 2}\n" for row in range(60))
    load("id,label,n,f\n" + rows, "u,v\n0,1\n1,0\n")
    assert re.findall(r"'(\w+)': this feature (\w+)", caplog.text) == [("n", "counts")]


def test_a_split_without_val_rows_takes_them_from_train(load):
    data = load(NODES.replace(",val,", ",Train,").replace("c,,,", "c,,test,"))
    assert sorted(split(data)[0] + split(data)[1]) == [0, 1, 2] and len(data.val) == 1
    assert data.test.tolist() == [3]
