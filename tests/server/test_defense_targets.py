"""Nodes that are sent beside `targets` cost nothing, so they must be no cover."""

from dataclasses import replace

import numpy as np
import pytest

from gmlaas_server.defenses import Context, build_defense
from gmlaas_server.defenses.guard.replay import ScoredRequests
from gmlaas_server.evidence import MAX_ITEMS
from gmlaas_shared.query import Query

FIRST = np.array([0])


def request(*rings, apart=None):
    """The first ring's nodes are the targets. Each later ring sends to the first node of the one before."""
    starts = np.cumsum([0, *map(len, rings)])
    edges = [(node, starts[i - 1]) for i in range(1, len(rings)) for node in range(starts[i], starts[i + 1])]
    x = np.vstack(rings if apart is None else [*rings, apart])
    return Query(x, np.array(edges, "i8").reshape(-1, 2).T.copy(), targets=np.arange(starts[1]))


def test_no_padding_delays_the_flag_on_forged_targets(fit_for, host):
    server = host(fitted := fit_for("node"))
    forged, real = fitted.marginals(30)[:, None], fitted.data.x.numpy()[:1500].reshape(30, 50, -1)

    def answered(requests):
        return len(server.key().answers(requests))

    alone = answered(map(request, forged))
    assert 0 < alone < len(forged)
    assert answered(map(request, forged, real)) <= alone
    assert answered(request(own, apart=pad) for own, pad in zip(forged, real, strict=True)) <= alone

    # Nor does it help to have sent them for free before, far from the target.
    key = server.key()
    assert key.answers([request(real[0, :1], np.vstack([*real[:1], *forged[:8]]))])
    assert len(key.answers(map(request, forged))) < len(forged) and key.standing.items > 3


@pytest.mark.parametrize("place", ["neighbour", "second hop", "before padding", "beyond the field"])
def test_forgeries_around_real_targets_are_flagged(fit_for, host, place):
    server = host(fitted := fit_for("node"))
    forged, real = fitted.marginals(60).reshape(30, 2, -1), fitted.data.x.numpy()[:1500].reshape(30, 50, -1)
    build = {
        "neighbour": lambda own, pad: request(pad[:1], own, apart=pad[1:]),
        "second hop": lambda own, pad: request(pad[:1], real[0, 1:2], own),
        "before padding": lambda own, pad: request(pad[:1], own, pad[1:]),
        "beyond the field": lambda own, pad: request(pad[:1], real[0, 1:2], real[0, 2:3], own),
    }[place]
    key, queries = server.key(), list(map(build, forged, real))
    answered = len(key.answers(queries))
    assert answered < 15 and key.standing.flagged and "around its targets" in key.standing.why

    simulated = ScoredRequests(fitted.defense.detector, queries, server.secret)
    before, after = (simulated.highest_wealth(np.arange(end))[0] for end in (answered, answered + 1))
    assert before < np.log(fitted.defense.watch().thresholds[0]) <= after


def test_an_honest_client_pays_for_its_targets_and_is_not_flagged(fit_for, host):
    key = host(fitted := fit_for("node")).key()
    whole = replace(fitted.data.graph.query(), targets=fitted.rows[:5])
    queries = [*(replace(query, targets=FIRST) for query in fitted.real), whole]
    assert fitted.are_true(queries, key.answers(queries))
    assert key.report.queries == len(fitted.real) + 5 and not key.standing.flagged


def test_a_huge_request_gives_the_store_a_bounded_number_of_items(fit_for):
    fitted = fit_for("node")
    query = request(*np.split(fitted.marginals(30_000), 3))
    assert len(fitted.defense.detector.judge([query], b"secret")[0].items) <= 2 * MAX_ITEMS


def test_decoy_gives_each_target_its_own_false_answer(fit_for, host):
    key = host(fitted := fit_for("node", "decoy")).key()
    key.ask(Query(fitted.marginals(100)))
    query, targets = fitted.real[0], np.array([2, 0])
    answer = key.ask(replace(query, targets=targets))
    assert key.standing.flagged and not fitted.true_rows(replace(query, targets=targets), answer).any()
    np.testing.assert_allclose(answer.probs, key.ask(query).probs[targets], atol=1e-5)


@pytest.mark.parametrize("name", ["prada", "adage"])
def test_records_follow_the_receptive_field_and_nothing_else(fit_for, name):
    fitted, defense = fit_for("node"), build_defense(name, {})
    defense.attach(fitted.plain, defense.fit(fitted.plain, None) if defense.needs_fit else {})
    target, near, other, pad = np.split(fitted.nodes(40), [1, 4, 7])

    def records(query):
        return defense.records(query, Context(0, b"secret"))

    assert records(request(target, near)) == records(request(target, near, apart=pad))
    assert records(request(target, near)) != records(request(target, other))


@pytest.mark.parametrize("name", ["meco", "reprogram"])
def test_a_network_with_noise_inside_answers_the_targets(fit_for, name):
    fitted, defense = fit_for("node"), build_defense(name, {"steps": 1})
    defense.attach(fitted.plain, defense.fit(fitted.plain, None))
    (served := defense.replacement()).open(b"secret")
    query, targets = replace(fitted.forged[0], x=5 * fitted.forged[0].x), np.array([2, 0])
    chosen = served.logits(replace(query, targets=targets))
    np.testing.assert_allclose(chosen, served.logits(query)[targets], atol=1e-5)
