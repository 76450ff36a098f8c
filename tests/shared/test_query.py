from dataclasses import replace

import numpy as np
import pytest

from gmlaas_shared.card import Card, Limits
from gmlaas_shared.errors import Invalid, TooLarge
from gmlaas_shared.query import Query, check, most_values

LIMITS = Limits(max_rows=4, max_nodes=5, max_edges=2, max_body_bytes=1000)


def card(task):
    shape = {"features": 2, "feature_range": (0, 1), "classes": 2, "hosted_nodes": 9}
    return Card(name="m", task=task, output="labels", limits=LIMITS, **shape)


def query(n=None, **ids):
    return Query(x=n and np.zeros((n, 2), "f4"), **{name: np.array(v, "i8") for name, v in ids.items()})


@pytest.mark.parametrize(
    ("task", "asked", "rows"),
    [
        ("node", query(3), 3),
        ("node", query(nodes=[8, 8]), 2),
        ("node", query(5, targets=[4]), 1),
        ("link", query(pairs=[[0], [8]]), 1),
        ("link", query(5, pairs=[[0, 1], [4, 2]]), 2),
        ("graph", query(3, batch=[0, 0, 1], edge_index=[[0], [1]]), 2),
    ],
)
def test_a_query_costs_one_per_row_of_its_answer(task, asked, rows):
    check(asked, card(task))
    assert asked.rows == rows


@pytest.mark.parametrize(
    ("task", "asked", "error", "cause"),
    [
        ("node", query(2, batch=[0, 0]), Invalid, "not batch"),
        ("node", query(edge_index=[[0], [1]]), Invalid, "needs x"),
        ("node", query(targets=[0]), Invalid, "targets needs x"),
        ("node", query(2, targets=[2]), Invalid, "node id 2"),
        ("node", query(2, targets=[]), Invalid, "empty"),
        ("node", query(2, edge_index=[[0], [1]], edge_type=[0]), Invalid, "not edge_type"),
        ("link", query(2, pairs=[[0], [1]], targets=[0]), Invalid, "not targets"),
        ("node", query(5), TooLarge, "5 queries"),
        ("node", query(2, edge_index=[[0] * 3, [1] * 3]), TooLarge, "3 edges"),
        ("link", query(2), Invalid, "needs pairs"),
        ("link", query(2, pairs=[[0], [2]]), Invalid, "node id 2"),
        ("link", query(6, pairs=[[0], [1]]), TooLarge, "6 nodes"),
        ("graph", query(2), Invalid, "needs batch"),
        ("graph", query(2, batch=[0]), Invalid, "1 entries"),
        ("graph", query(2, batch=[0, 2]), Invalid, "without gaps"),
        ("graph", query(2, batch=[1, 1]), Invalid, "from 0"),
        ("graph", query(3, batch=[0, 1, 0]), Invalid, "count up"),
        ("graph", query(2, batch=[0, 1], edge_index=[[0], [1]]), Invalid, "different graphs"),
    ],
)
def test_refusals_name_their_cause(task, asked, error, cause):
    with pytest.raises(error, match=cause):
        check(asked, card(task))


def test_the_digest_follows_meaning():
    assert query(2).digest() == query(2, edge_index=[[], []]).digest()
    assert query(nodes=[0, 1]).digest() != query(nodes=[1, 0]).digest() != query(pairs=[[1], [0]]).digest()


EDGED = Card.model_validate(
    card("node").model_dump()
    | {
        "categories": (0, 3),
        "edge_features": 2,
        "edge_categories": (4, 0),
        "edge_weights": True,
        "edge_types": 2,
    }
)
BONDED = Query(
    np.array([[0.5, 2], [-1, 0]], "f4"),
    np.array([[0], [1]]),
    edge_attr=np.array([[3, 0.5]], "f4"),
    edge_weight=np.ones(1, "f4"),
    edge_type=np.array([1]),
)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"x": [[0, 3], [0, 0]]}, r"x\[0\]\[1\] is 3, but it is a code: a whole number from 0 to 2"),
        ({"x": [[0, 0], [0, 0.5]]}, r"x\[1\]\[1\] is 0.5, but it is a code"),
        ({"edge_attr": None}, r"needs edge_attr, of shape \[1, 2\]"),
        ({"edge_attr": [[0]]}, r"must have shape \[1, 2\], not \[1, 1\]"),
        ({"edge_attr": [[-1, 0]]}, "from 0 to 3"),
        ({"edge_attr": [[0, np.nan]]}, "must be finite"),
        ({"edge_weight": [1, 1]}, "edge_weight has 2 entries, but edge_index has 1 edges"),
        ({"edge_weight": 1}, "must be a list"),
        ({"edge_weight": [np.inf]}, r"edge_weight\[0\] is inf"),
        ({"edge_type": [2]}, r"edge_type\[0\] is 2, but it is a code: a whole number from 0 to 1"),
    ],
)
def test_edge_fields_and_codes_must_fit_the_card(change, cause):
    check(BONDED, EDGED)
    arrays = {name: None if given is None else np.array(given, "f4") for name, given in change.items()}
    with pytest.raises(Invalid, match=cause):
        check(replace(BONDED, **arrays), EDGED)


def test_a_query_with_no_edges_needs_no_edge_fields():
    check(query(2), EDGED)
    shapes = {name: array.shape for name, array in query(2).completed(EDGED).edge_fields().items()}
    assert shapes == {"edge_attr": (0, 2), "edge_weight": (0,), "edge_type": (0,)}
    assert [most_values(EDGED, name) for name in shapes] == [4, 2, 2]


def test_a_plain_card_names_none_of_the_optional_inputs():
    assert not [name for name in card("node").model_dump() if "edge" in name or "categories" in name]
