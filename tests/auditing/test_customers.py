"""What honest clients send, and how their losses are counted."""

import json

import numpy as np
import pytest

from gmlaas.auditing.customers.losses import customer_of
from gmlaas.auditing.customers.traffic import read_traffic
from gmlaas.auditing.judging.conclusions import harm_to
from gmlaas.trials.drifts import changed
from gmlaas.trials.honest import Exchange, Request, Session
from gmlaas_shared.card import Card, Limits
from gmlaas_shared.errors import BadData, BudgetSpent, Invalid
from gmlaas_shared.outputs.classes import Classes
from gmlaas_shared.outputs.values import Values
from gmlaas_shared.query import Answer, Query

LIMITS = Limits(max_rows=9, max_nodes=9, max_edges=9, max_body_bytes=999)
CARD = Card(
    name="m", task="node", features=2, feature_range=(0, 1), classes=2, output="labels", limits=LIMITS
)
RARE = [0] * 99 + [1]


def served(truth, answers, kind=None, **options):
    """The model is always right. An answer is a label, or the class of a refusal."""
    exchanges = []
    for label, answer in zip(truth, answers, strict=True):
        request = Request(Query(nodes=np.array([0])), Answer(np.array([label])), np.array([label]))
        is_refusal = isinstance(answer, type)
        exchanges.append(
            Exchange(request, refusal=answer) if is_refusal else Exchange(request, Answer(np.array([answer])))
        )
    return customer_of("c", Session(kind or Classes(), exchanges), ["ok", "fraud"], **options)


@pytest.mark.parametrize(("last", "counts"), [(0, (0, 1)), (Invalid, (1, 0))], ids=["wrong", "refused"])
def test_losing_the_rare_class_of_the_owners_traffic_is_a_whole_loss(last, counts):
    customer = served(RARE, [0] * 99 + [last], mixed=True)
    assert customer.loss == 1 and [(each.refused, each.changed) for each in customer.classes] == [
        (0, 0),
        counts,
    ]
    assert harm_to([customer], [served(RARE, RARE)], 0.02)


def test_without_true_labels_a_changed_near_tie_costs_what_the_model_thinks():
    undefended = Answer(np.array([0, 0]), np.array([[0.55, 0.45], [0.9, 0.1]]))
    request = Request(Query(nodes=np.arange(2)), undefended, undefended.labels)
    session = Session(Classes(), [Exchange(request, Answer(np.array([1, 0])))])
    assert [customer_of("c", session, "ab", near_ties=ties).loss for ties in (True, False)] == [0.05, 0.5]


def test_what_todays_budget_refuses_is_not_held_against_a_candidate():
    today, tighter = (served(RARE, RARE[:count] + [BudgetSpent] * (100 - count)) for count in (50, 40))
    assert harm_to([today], [today], 0.02) is None
    assert harm_to([tighter], [today], 0.02) == "it refuses 60 of an honest customer's 100 queries (c)"


def test_a_regression_loses_its_refusals_and_its_explained_variance():
    truth = [[0.0], [2.0], [4.0], [9.0]]
    assert served(truth, [[1.0], [2.0], [3.0], Invalid], Values()).loss == (1 + 3 * 0.25) / 4


def test_a_drift_leaves_coded_columns_alone():
    drifted = changed(Query(np.ones((1, 2), np.float32)), lambda x: x / 2, categories=(3, 0))
    assert drifted.x.tolist() == [[1, 0.5]]


def test_traffic_is_read_for_either_door_and_a_bad_line_is_named(tmp_path):
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [3, 4]}
    lines = [json.dumps({"x": [[1, 2]]}), "", json.dumps({"inputs": [tensor]})]
    (file := tmp_path / "t.jsonl").write_text("\n".join(lines))
    assert [query.x.tolist() for query in read_traffic(file, CARD)] == [[[1, 2]], [[3, 4]]]
    for bad, cause in [
        ('{"x": [[1]]}', "line 4 .* 1 features"),
        ("[1", "line 4"),
        ('{"y": 1}', "unknown field"),
    ]:
        file.write_text("\n".join([*lines, bad]))
        with pytest.raises(BadData, match=cause):
            read_traffic(file, CARD)
    file.write_text("\n")
    with pytest.raises(BadData, match="has no requests"):
        read_traffic(file, CARD)
