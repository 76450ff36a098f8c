"""`tiebreak`: its answers, its band and its test."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.special import softmax

from gmlaas.verification.suspects import first_rows
from gmlaas_server.defenses import Context, build_defense
from gmlaas_server.defenses.tiebreak.band import fit_band
from gmlaas_server.defenses.tiebreak.betting import bet
from gmlaas_server.defenses.tiebreak.cells import Cells, fit_cells
from gmlaas_server.defenses.tiebreak.defense import Coins
from gmlaas_server.defenses.tiebreak.ties import Tie, gaps, serve
from gmlaas_server.defenses.tracing import Probed
from gmlaas_server.inference.predictor import load_predictor
from gmlaas_server.metering.items import Item
from gmlaas_server.offline.seeds import seeded
from gmlaas_shared.query import Query

KEY, OTHER_KEY = Context(0, b"s", "key"), Context(0, b"s", "other")
BAND = 1.0


@pytest.fixture(scope="module", params=["victim", "link_victim", "graph_victim"])
def defended(request):
    """With a wide band, and a query for the victim's own rows."""
    victim, tiebreak = (
        load_predictor(request.getfixturevalue(request.param), "cpu"),
        build_defense("tiebreak", {}),
    )
    with seeded(0):
        tiebreak.attach(victim, tiebreak.fit(victim, None) | {"band": torch.tensor(BAND)})
    query = victim.data.graph.query()
    query = replace(query, targets=np.arange(query.rows)) if victim.data.task == "node" else query
    return victim, tiebreak, query.take(np.arange(min(query.rows, 1000)))


def labels(defended, query, context=KEY):
    victim, tiebreak, _ = defended
    return tiebreak.filter(query, victim.logits(query).copy(), context).argmax(1)


def test_only_ties_change_and_about_half_of_them_for_each_key(defended):
    victim, tiebreak, query = defended
    true = victim.logits(query)
    served, tied = tiebreak.filter(query, true.copy(), KEY), gaps(true, False) < BAND
    assert (served[~tied] == true[~tied]).all()
    np.testing.assert_allclose(np.sort(served), np.sort(true), atol=1e-3)
    assert (softmax(served, 1).argmax(1) == served.argmax(1)).all()
    assert 0.25 < (served.argmax(1) != true.argmax(1))[tied].mean() < 0.75
    assert 0.25 < (served.argmax(1) != labels(defended, query, OTHER_KEY))[tied].mean() < 0.75


def test_an_item_keeps_its_coin_in_another_order_by_id_and_with_rounding_noise(defended):
    victim, _, query = defended
    first, backwards = labels(defended, query), np.arange(query.rows)[::-1].copy()
    assert (labels(defended, query.take(backwards)) == first[backwards]).all()
    noise = np.random.default_rng(0).normal(0, 1e-6, query.x.shape).astype("f4")
    assert (labels(defended, replace(query, x=query.x + noise)) == first).all()
    if victim.data.task != "graph":
        assert (labels(defended, Query(nodes=query.targets, pairs=query.pairs)) == first).all()
    if victim.data.task == "link":
        assert (labels(defended, replace(query, pairs=query.pairs[::-1].copy())) == first).all()


def test_a_kept_item_asks_the_same_question_and_notes_the_answer(defended):
    victim, tiebreak, query = defended
    if query.batch is None:  # so that no neighbourhood is cut short
        query = query.keep_edges(np.arange(0, query.edge_count, 8))
    served = (true := victim.logits(query)).copy()
    marks = list({mark.id: mark for mark in tiebreak.mark(query, served, KEY)}.values())[:20]
    records = tiebreak.additions(query, marks, 10**9).records
    items, rows = [Item.from_record(records[mark.id]) for mark in marks], [mark.row for mark in marks]
    again = first_rows(victim, [item.query for item in items])
    np.testing.assert_allclose(again, true[rows], atol=1e-3)
    finding = bet({"key": Probed(items, served[rows])}, 1).by_key["key"]
    assert finding.counts == {"ties": len(rows), "ties_followed": len(rows)}


def test_the_band_meets_each_limit_and_never_reads_the_test_items(link_victim):
    victim = load_predictor(link_victim, "cpu")
    by_share, by_loss = fit_band(victim, 0.5, 0.01), fit_band(victim, 0.002, 0.5)
    assert 0.005 < by_share["changed"] <= 0.01 and 0.001 < by_loss["loss"] <= 0.002
    victim.data.pairs[:, victim.data.test] = 0
    assert fit_band(victim, 0.5, 0.01) == by_share


def test_nodes_with_equal_features_are_told_apart_by_their_neighbours(victim):
    data = load_predictor(victim, "cpu").data
    data = data.with_fields(x=torch.ones(len(data.x), 1))
    cells, rows = Cells(fit_cells(data), data), np.arange(300)
    by_id = cells.of(Query(nodes=rows), rows)
    assert len(set(by_id)) > 50 and by_id == cells.of(data.graph.query(), rows)


@pytest.mark.parametrize("level", [0, 30, -1e4])
@pytest.mark.parametrize("served_high", [False, True])
def test_an_exact_tie_is_broken_in_the_probabilities_too(level, served_high):
    serve(logits := np.float32([level, level, level]), Tie(1, 2, 0, served_high))
    assert softmax(logits).argmax() == 1 + served_high


def test_a_multi_label_row_has_a_coin_for_its_least_certain_label_alone(victim):
    data = load_predictor(victim, "cpu").data
    true = np.random.default_rng(0).normal(0, 2, (500, 6)).astype("f4")
    query, served = Query(nodes=np.arange(500)), true.copy()
    marks = Coins(0.2, Cells(fit_cells(data), data), "labels").toss(query, served, KEY)
    changed = (served > 0) != (true > 0)
    assert changed.sum(1).max() == 1 and np.abs(true[changed]).max() < 0.2
    assert 0.35 < changed.sum() / len(marks) < 0.65
    items, rows = [Item(mark.note, query) for mark in marks], [mark.row for mark in marks]
    parrot, honest = (bet({"key": Probed(items, scores[rows])}, 1).pooled_p for scores in (served, true))
    assert parrot < 1e-20 and honest > 0.001


def probed(coins):
    """By a suspect that always chooses the higher class."""
    items = [Item(Tie(0, 1, 0.1, bool(coin)).note(), Query(nodes=np.zeros(1, int))) for coin in coins]
    return Probed(items, np.tile(np.float32([-1, 1]), (len(items), 1)))


def test_a_key_that_stops_when_it_looks_guiltiest_is_named_no_more_often_than_the_level():
    coins = np.random.default_rng(0).random((400, 200)) < 0.5
    scores = (2 * coins - 1).cumsum(1) / np.sqrt(np.arange(1, 201))
    assert (scores.max(1) > 1.65).mean() > 0.25  # as often as a count of agreements would name it
    stopped = [probed(own[: end + 1]) for own, end in zip(coins, scores.argmax(1), strict=True)]
    p = np.array([bet({"key": own}, 1).by_key["key"].uncorrected_p for own in stopped])
    assert (p <= 0.05).mean() <= 0.05


def test_keys_that_each_show_too_little_are_caught_together_and_one_among_innocents_too():
    spread = bet({str(key): probed([1, 1]) for key in range(20)}, 20)
    assert spread.pooled_p < 1e-6 and min(each.uncorrected_p for each in spread.by_key.values()) > 0.2
    innocents = {str(key): probed([0, 1] * 50) for key in range(19)}
    alone = bet(innocents | {"thief": probed([1] * 20)}, 20)
    assert alone.pooled_p <= 20 * alone.by_key["thief"].uncorrected_p < 0.01
    assert bet(innocents, 19).pooled_p == 1
