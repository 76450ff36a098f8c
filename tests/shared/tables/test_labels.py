"""Labels in a table, of every kind."""

import polars as pl
import pytest
import torch

from gmlaas import GmlaasError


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


def test_a_placeholder_that_missing_leaves_out_is_pointed_out(load, caplog):
    assert load(*labelled("a", "x", "Unknown"), options='missing = ["x"]').class_names == ("Unknown", "a")
    assert "read 'Unknown' as a class" in caplog.text


@pytest.mark.parametrize("other", ["Cat", "CAT", "cat.", "\uff43\uff41\uff54"])
def test_another_spelling_of_a_class_is_that_class(load, caplog, other):
    files = labelled(other, "cat", "dog", "cat")
    data = load(*files)
    assert (data.class_names, data.y.tolist()) == (("cat", "dog"), [0, 0, 1, 0])
    assert "other spellings" in caplog.text
    assert load(*files, options="exact_labels = true").classes == 3


def test_case_tells_symbols_apart_and_width_does_not(load, caplog):
    assert load(*labelled("Co", "CO", "1", "\uff11", "1.")).class_names == ("1", "CO", "Co")
    assert "different classes: 'CO', 'Co'" in caplog.text


def test_measurements_are_values_and_whole_numbers_have_to_be_said_to_be(load):
    data = load(*labelled(*(n + 0.25 for n in range(9)), "NA"))
    assert (data.kind, data.classes, data.y[:2].tolist()) == ("values", 1, [[0.25], [1.25]])
    assert data.labelled.tolist() == [True] * 9 + [False]
    assert load(*labelled(1, 2, 1)).kind == "classes"
    assert load(*labelled(1, 2, 1), options='kind = "values"').y.tolist() == [[1], [2], [1]]


def test_several_labels_in_columns_in_lists_or_by_name(load):
    edges, y = "u,v\n0,1\n", [[1, 1], [0, 1], [1, 0]]
    data = load("id,f,a,b\n0,1,1,yes\n1,1,0,1\n2,1,1,\n", edges, options='label = ["a", "b"]')
    assert (data.kind, data.class_names) == ("labels", ("a", "b"))
    assert data.y.nan_to_num(-1).tolist() == [*y[:2], [1, -1]]
    assert load(*labelled(*(f'"{row}"' for row in y)), options="").y.tolist() == y
    assert load(*labelled("a|b", "b", "a"), options='kind = "labels"').y.tolist() == y


def test_a_word_among_measurements_does_not_make_them_classes(load):
    with pytest.raises(GmlaasError, match="'#DIV/0!' is not a number"):
        load(*labelled(*(n + 0.25 for n in range(9)), "#DIV/0!"))


@pytest.mark.parametrize("options", ["", 'kind = "labels"'])
def test_lists_of_labels_may_lack_an_item_or_a_row(load, options):
    data = load(*labelled('"[1, nan, 1]"', "", '"[0, 1, 1]"'), options=options)
    assert (data.kind, data.y.nan_to_num(9).tolist()) == ("labels", [[1, 9, 1], [9, 9, 9], [0, 1, 1]])


def test_lists_may_number_the_labels_that_apply(load):
    data = load(*labelled('"[0, 2]"', '"[1, 2]"'), options='kind = "labels"')
    assert data.y.tolist() == [[1, 0, 1], [0, 1, 1]]
    with pytest.raises(GmlaasError, match=r'differ in length.*kind = "labels"'):
        load(*labelled('"[0, 2]"', '"[0, 1, 2]"'), options="")


@pytest.mark.parametrize(
    ("lists", "kind", "y"),
    [
        ([[0.5, None], None, [1.5, 2]], "values", [[0.5, 9], [9, 9], [1.5, 2]]),
        ([["a", "b"], [], None], "labels", [[1, 1], [0, 0], [9, 9]]),
        ([[1, 0], [0, 1], [1, 0]], "classes", [0, 1, 0]),
    ],
)
def test_lists_of_labels_in_parquet(load, tmp_path, lists, kind, y):
    labels = pl.Series(lists, strict=False)
    pl.DataFrame({"id": range(3), "f": 1, "label": labels}).write_parquet(tmp_path / "nodes.parquet")
    assert load(None, "u,v\n0,1\n", options=f'kind = "{kind}"').y.nan_to_num(9).tolist() == y


def test_rare_labels_that_never_meet_are_not_classes(load):
    data = load("id,f,a,b\n0,1,1,0\n1,1,0,1\n2,1,0,0\n", "u,v\n0,1\n", options='label = ["a", "b"]')
    assert (data.kind, data.y.tolist()) == ("labels", [[1, 0], [0, 1], [0, 0]])


def test_molecules_in_tables_have_codes_and_a_value_repeated_on_their_atoms(load):
    atoms = [f'{n},{atom},{n + 0.25},"{[n + 5] + [atom] * 8}"\n' for n in range(10) for atom in range(2)]
    bonds = [f'{n},0,1,"[{n % 3}, 0, 1]"\n' for n in range(10)]
    data = load("graph,id,label,x\n" + "".join(atoms), "graph,u,v,edge_attr\n" + "".join(bonds))
    assert (data.kind, data.y[:, 0].tolist()) == ("values", [n + 0.25 for n in range(10)])
    assert (data.categories, data.edge_categories) == ((15, *[2] * 8), (3, 2, 2))


@pytest.mark.parametrize("form", ['"{},250.5"', '"{}.250,5"', "{} 250.5"])
def test_thousands_separators_do_not_make_measurements_classes(load, form):
    with pytest.raises(GmlaasError, match="no thousands separator"):
        load(*labelled(*(form.format(n) for n in range(1, 9))))
