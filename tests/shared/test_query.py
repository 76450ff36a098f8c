import numpy as np
import pytest

from gmlaas_shared.card import Card, Limits
from gmlaas_shared.errors import Invalid, TooLarge
from gmlaas_shared.query import Query, check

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
