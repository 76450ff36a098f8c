"""An owner's class order, split and predictions."""

import pytest
from tests.shared.tables.sample import BARE, RING, split

from gmlaas import GmlaasError
from gmlaas_shared.datasets.owner_tables import read_predictions, with_class_order, with_split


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


def test_an_owners_split_and_predictions_of_values(load, tmp_path):
    data = load("id,a,b\nx,1,2\ny,3,\nz,5,6\n", "u,v\nx,y\n", options='label = ["a", "b"]')
    (file := tmp_path / "own.csv").write_text("id,split,b,a\nz,train,6.5,5.5\nx,val,2,1\ny,test,4,3\n")
    assert split(with_split(data, file)) == [[2], [0], [1]]
    batch, scores = read_predictions(file, data)
    assert (batch.rows.tolist(), scores.tolist()) == ([2, 0, 1], [[5.5, 6.5], [1, 2], [3, 4]])
