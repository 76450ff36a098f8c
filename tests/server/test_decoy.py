"""What `decoy` adds to `guard`: false answers for a flagged key."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from tests.server.guarded import TASKS, Fitted, one_by_one

from gmlaas_server.defense_parts.storage import read_fit
from gmlaas_server.defenses import Context
from gmlaas_shared.datasets.traffic import RealTraffic
from gmlaas_shared.query import Query

# A model and its `decoy` as commit 6fb5bc1 stored them, and what a flagged key then got for nodes 0 to 29.
OLD_FIT = Path(__file__).with_name("format2") / "words"
OLD_LABELS = [2, 2, 0, 0, 2, 1, 2, 1, 0, 1, 0, 0, 1, 2, 0, 1, 2, 1, 0, 0, 2, 2, 1, 0, 0, 0, 0, 0, 1, 1]


@pytest.mark.parametrize("task", TASKS)
def test_answers_are_false_from_the_flag_on_and_never_before(fit_for, host, task):
    server = host(fitted := fit_for(task, "decoy"))
    data, honest, forger, flags, altered = fitted.data, server.key(), server.key(), [], 0
    for query in [*fitted.real[:2], *fitted.forged[:40]]:
        true = fitted.true_rows(query, forger.ask(query))
        flags.append(forger.standing.flagged)
        assert not true.any() if flags[-1] else true.all()
        altered += (~true).sum()
    assert not any(flags[:2]) and flags[-1] and forger.report.altered == altered

    later = data.graph.take(data.test).query() if task == "graph" else RealTraffic(data, 0).by_id(fitted.rows)
    queries = [*fitted.real, later]
    answers = honest.answers(queries)
    assert fitted.are_true(queries, answers) and honest.report.altered == 0
    # Real items get the other model too: always the same, as sure as the victim, and unrelated to it.
    true, (false, again) = answers[-1], forger.answers([later, later])
    assert np.array_equal(false.probs, again.probs)
    assert false.probs.max(1).mean() == pytest.approx(true.probs.max(1).mean(), abs=0.1)
    assert (false.labels == true.labels).mean() == pytest.approx(1 / data.classes, abs=0.1)


def test_it_flags_the_same_keys_as_guard(fit_for, host):
    guard, decoy = fit_for("node"), fit_for("node", "decoy")
    forged = one_by_one(guard.marginals(60))
    true = [
        decoy.true_rows(*each).all() for each in zip(forged, host(decoy).key().answers(forged), strict=True)
    ]
    assert 0 < len(host(guard).key().answers(forged)) == true.index(False)


def test_a_retry_gets_the_true_answer_that_it_got_before_the_flag(fit_for, host):
    key, real = host(fitted := fit_for("node", "decoy")).key(), Query(fitted.nodes(2))
    first = key.ask(real, "first")
    key.ask(Query(fitted.marginals(100)))
    assert fitted.are_true([real] * 2, [first, key.ask(real, "first")])
    assert not fitted.true_rows(real, key.ask(real, "second")).any()


@pytest.mark.parametrize(
    ("settings", "true"),
    [
        ({}, [True, True]),
        ({"outliers": 0.01}, [False, True]),
        ({"outliers": 0.01, "action": "log"}, [True] * 2),
    ],
)
def test_a_blatant_row_gets_a_false_answer_before_the_flag_only_if_asked_for(fit_for, host, settings, true):
    key = host(fitted := fit_for("node", "decoy"), **settings).key()
    query = Query(np.vstack([np.full(64, -3, "f4"), fitted.nodes(1)]))
    assert fitted.true_rows(query, key.ask(query)).tolist() == true and not key.standing.flagged


@pytest.mark.parametrize("defenses", [["top-k", "decoy"], ["decoy", "top-k"]])
def test_other_defenses_filter_the_false_answers_too(fit_for, host, defenses):
    key = host(fitted := fit_for("node", "decoy"), {"defense": defenses}).key()
    answer = key.ask(query := Query(fitted.marginals(200)))
    assert key.standing.flagged and (answer.labels == fitted.plain.logits(query).argmax(1)).mean() < 0.3
    assert (np.count_nonzero(answer.probs, axis=1) == 1).all()


@pytest.mark.parametrize("task", TASKS)
def test_false_answers_are_finite_for_any_input(fit_for, task):
    fitted = fit_for(task, "decoy")
    for scale in (0, 1e-42, -1e6):
        query = replace(fitted.real[0], x=fitted.real[0].x * scale, edge_index=None)
        true = fitted.plain.logits(query)
        with np.errstate(all="raise", under="ignore"):
            false = fitted.defense.filter(query, true, Context(0, b"", flagged=True))
        assert false.shape == true.shape and np.isfinite(false).all() and not np.allclose(false, true)


def test_a_fit_of_format_2_serves_with_the_new_detector_and_the_same_false_answers(host):
    stored = {file: file.read_bytes() for file in OLD_FIT.rglob("*") if file.is_file()}
    server, random = host(fitted := Fitted(OLD_FIT, "decoy")), np.random.default_rng(0)
    assert read_fit(OLD_FIT, "decoy").format == 2

    # The detector that it holds gave this customer 38% true labels.
    honest, x = server.key(), fitted.nodes(45)
    drifted = one_by_one(0.9 * x + 1e-6 * random.standard_normal(x.shape, "f4"))
    assert fitted.are_true(drifted, honest.answers(drifted)) and not honest.standing.flagged

    forger, noise = server.key(), random.normal(size=(40, 24)).astype("f4")
    assert fitted.true_rows(Query(noise[:1]), forger.ask(Query(noise[:1]))).all()  # its `outliers` are off
    forger.ask(Query(noise))
    assert forger.standing.flagged and forger.ask(Query(nodes=np.arange(30))).labels.tolist() == OLD_LABELS
    assert stored == {file: file.read_bytes() for file in OLD_FIT.rglob("*") if file.is_file()}
