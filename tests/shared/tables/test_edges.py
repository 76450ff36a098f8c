"""Edges in a table: their direction, their fields and the link task."""

import pytest
from tests.shared.tables.sample import BARE, EDGES, RING, X, assert_clean

from gmlaas import GmlaasError


@pytest.mark.parametrize("more", ["7,007\nNA,7\nb,NA\n", "b,NA\n", "007,7\n007,7\n"])
def test_edges_in_both_directions_or_repeated_count_once(load, more):
    assert_clean(load(edges=EDGES + more))


def test_added_reverse_edges_are_pointed_out_and_a_directed_graph_stays_directed(load, caplog):
    load(edges=EDGES + "7,007\nNA,7\nb,NA\n")
    assert not caplog.text
    load()
    assert "added the reverse of 3 edges" in caplog.text
    assert load(options="directed = true").edge_index.tolist() == [[0, 1, 2], [1, 2, 3]]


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


def test_listed_non_edges_do_not_become_links(load):
    nodes = "id,f\n" + "".join(f"{node},1\n" for node in range(20))
    edges = "source,target,label\n" + "".join(f"{node},{node + 1},{node % 2}\n" for node in range(19))
    with pytest.raises(GmlaasError, match="column 'label': this seems to mark non-edges"):
        load(nodes, edges, task="link")
    assert load(nodes, edges, task="link", options='ignore = ["label"]').y.sum() == 19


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


def test_weights_types_and_features_follow_their_edges(load):
    edges = "to,from,Weight,relation,km,lanes\n7,NA,0.5,road,9,1\n007,7,2,rail,4,3\n"
    options = 'edge_type = "relation"\nedge_features = ["km", "lanes"]\nedge_categories = ["lanes"]'
    data = load(edges=edges, options=options)
    assert data.edge_index.tolist() == [[0, 1, 1, 2], [1, 0, 2, 1]]
    assert data.graph.edge_weight.tolist() == [2, 2, 0.5, 0.5]
    assert data.graph.edge_type.tolist() == [0, 0, 1, 1]
    assert data.graph.edge_attr.tolist() == [[4, 3], [4, 3], [9, 1], [9, 1]]
    assert (data.schema.edge_categories, data.schema.edge_types) == ((0, 4), 2)


@pytest.mark.parametrize("weight", ["", "-2", "heavy"])
def test_weights_that_do_not_fit_are_left_out_unless_they_were_asked_for(load, caplog, weight):
    edges = f"source,target,weight\n007,7,2\n7,NA,{weight}\nNA,b,1\n"
    assert load(edges=edges).graph.edge_weight is None and "'weight' not read" in caplog.text
    with pytest.raises(GmlaasError, match="row 3, column 'weight'"):
        load(edges=edges, options='edge_weight = "weight"')


def test_another_spelling_of_an_edge_type_is_that_type(load):
    data = load(edges="u,v,edge_type\n007,7,road\n7,NA,rail\nNA,b,Road.\n", options="directed = true")
    assert data.graph.edge_type.tolist() == [1, 0, 1]


def test_each_type_of_an_undirected_edge_leads_both_ways(load):
    data = load(edges="u,v,edge_type\n007,7,0\n7,007,1\n7,NA,0\n")
    edges = zip(*data.edge_index.tolist(), data.graph.edge_type.tolist(), strict=True)
    assert sorted(edges) == [(0, 1, 0), (0, 1, 1), (1, 0, 0), (1, 0, 1), (1, 2, 0), (2, 1, 0)]
