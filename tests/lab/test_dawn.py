"""`dawn`, and its test in `gmlaas verify`."""

import itertools
import json

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import gmlaas
from gmlaas.cli import app
from gmlaas.trials.hosting import local_transport
from gmlaas.verification.suspects import first_rows
from gmlaas_attacker.runs.runner import run_attack
from gmlaas_server.defenses import Context, build_defense
from gmlaas_server.defenses.dawn import draws_of, marked, wrong_labels
from gmlaas_server.defenses.tracing import Probed
from gmlaas_server.inference.predictor import Predictor
from gmlaas_server.metering.items import Item
from gmlaas_shared.datasets import stored_dataset
from gmlaas_shared.query import Query

ALL_SAMPLED = {"rate": 0.25}


@pytest.fixture(autouse=True)
def fixed_keys(monkeypatch):
    monkeypatch.setattr("gmlaas.trials.hosting.new_key", map("gml_{}".format, itertools.count()).__next__)


def predictor(folder):
    return Predictor(gmlaas.load_model(folder), stored_dataset(folder))


def dawn_of(victim, **settings):
    (dawn := build_defense("dawn", settings)).attach(victim, {})
    return dawn


def watermarking(model, url, **settings):
    policy = {"redis": url, "rate": "off", "secret": "fixed", "device": "cpu"}
    return local_transport(model, defense=["dawn"], defenses={"dawn": settings}, **policy)


def kept(dawn, query, logits, context):
    """The items, and the row of each. It marks `logits`."""
    marks = dawn.mark(query, logits, context)
    records = dawn.additions(query, marks, 10**9).records
    rows = {mark.id: mark.row for mark in reversed(marks)}
    return [Item.from_record(record) for record in records.values()], [rows[own] for own in records]


def finding(dawn, items, scores, true):
    return dawn.test({"key": Probed(items, scores)}, 1, lambda items: true).by_key["key"]


def some_query(victim, ids):
    random, task = np.random.default_rng(0), victim.data.task
    if task == "graph":
        return victim.data.graph.take(torch.arange(60)).query()
    pairs = np.stack([np.arange(60), np.r_[0, 61:120]]) if task == "link" else None
    if ids:
        return Query(nodes=np.arange(60)) if pairs is None else Query(pairs=pairs)
    return Query(random.random((120, 64), "f4"), random.integers(120, size=(2, 150)), pairs=pairs)


@pytest.mark.parametrize(
    ("model", "ids"), [*itertools.product(["victim", "link_victim"], [False, True]), ("graph_victim", False)]
)
def test_the_records_alone_tell_which_answers_were_altered_and_how(request, model, ids):
    victim = predictor(request.getfixturevalue(model))
    query, dawn, context = some_query(victim, ids), dawn_of(victim, **ALL_SAMPLED), Context(0, b"s", "key")
    true = victim.logits(query)
    items, rows = kept(dawn, query, served := true.copy(), context)
    draws, again = draws_of(items), first_rows(victim, [item.query for item in items])
    np.testing.assert_allclose(again, true[rows], atol=1e-3)
    assert 0 < marked(draws).sum() < query.rows / 2
    assert (
        served[rows].argmax(1) == np.where(marked(draws), wrong_labels(draws, again), again.argmax(1))
    ).all()
    assert ((served[rows] != true[rows]).any(1) == marked(draws)).all()

    p, counts, _ = finding(dawn, items, served[rows], again)
    assert (counts["marks_repeated"], counts["controls_repeated"]) == (counts["marks"], 0) and p < 0.01


def test_marks_have_the_stated_rate_spread_over_the_classes_and_differ_by_key():
    query, logits = Query(nodes=np.arange(20_000)), np.tile(np.float32([0, 0, 1, 0, 0]), (20_000, 1))
    one, other = (
        build_defense("dawn", {"rate": 0.04}).filter(query, logits.copy(), Context(0, b"s", key)).argmax(1)
        for key in ("one", "other")
    )
    np.testing.assert_allclose(np.bincount(one) / len(one), [0.01, 0.01, 0.96, 0.01, 0.01], atol=0.003)
    assert (other[one != 2] != 2).mean() < 0.08


def test_no_other_defense_undoes_the_marks(victim, monkeypatch):
    monkeypatch.setattr("gmlaas.trials.hosting.new_key", lambda: "gml_the-same")
    answers = []
    for order in (["flip", "dawn"], ["dawn", "flip"]):
        with local_transport(victim, defense=order, defenses={"dawn": ALL_SAMPLED}, secret="fixed") as client:
            answers.append(client.send(Query(nodes=np.arange(300)), "a")[0].labels.tolist())
    assert answers[0] == answers[1]


@pytest.mark.parametrize("kind", ["stubborn", "contrary"])
def test_p_values_of_an_innocent_suspect_are_uniform(link_victim, kind):
    """One always says class 1, so every score ties. The other gives the keyed wrong label of every mark."""
    victim, query = predictor(link_victim), Query(pairs=np.arange(60).reshape(2, -1))
    true, dawn = victim.logits(query), dawn_of(victim, **ALL_SAMPLED)
    scores = np.tile(np.float32([0, 1]), (30, 1)) if kind == "stubborn" else -(true**3)
    keys = (kept(dawn, query, true.copy(), Context(0, b"s", str(key))) for key in range(100))
    p = np.array([finding(dawn, items, scores[rows], true[rows]).uncorrected_p for items, rows in keys])
    assert (p <= 0.05).sum() <= 11 and 35 <= (p <= 0.5).sum() <= 65


def test_verify_names_the_key_that_made_the_surrogate_and_no_other(victim, link_victim, redis_url, tmp_path):
    with watermarking(victim, redis_url, rate=0.15) as transport:
        keys = {"first": transport, "second": transport.another()}
        for name, key in keys.items():  # the same seed, so the very same queries
            run_attack(key, method="random-graph", budget=2400, out=tmp_path / name, settings={"lr": 0.01})
        ids = [key.usage().id for key in keys.values()]

    named, other = gmlaas.verify(tmp_path / "first", victim, redis=redis_url)
    assert [(key.id, key.trained_on) for key in (named, other)] == [(ids[0], True), (ids[1], False)]
    assert named.p_value == 2 * named.uncorrected_p
    assert not any(key.trained_on for key in gmlaas.verify(victim, victim, redis=redis_url))

    command = ["verify", str(tmp_path / "second/surrogate"), "--victim", str(victim), "--redis", redis_url]
    verdicts = json.loads(CliRunner().invoke(app, [*command, "--json"]).stdout)
    assert [key["id"] for key in verdicts if key["trained_on"]] == ids[1:]
    assert (
        CliRunner().invoke(app, [*command, "--page", str(tmp_path / "page")]).stdout.count("not shown") == 1
    )

    for suspect, original, level, cause in [
        (link_victim, victim, 0.01, "has task link"),
        (link_victim, link_victim, 0.01, "no marks of the model in .*links"),
        (tmp_path, victim, 0.01, "not a model folder"),
        (victim, victim, 5, "between 0 and 1"),
    ]:
        with pytest.raises(gmlaas.GmlaasError, match=cause):
            gmlaas.verify(suspect, original, redis=redis_url, level=level)
