"""Input validation, rounding and top-k, as served."""

import numpy as np
import pytest

from gmlaas.trials.hosting import local_transport
from gmlaas_server.defenses import Context, build_defense
from gmlaas_shared.errors import Invalid
from gmlaas_shared.query import Query


@pytest.fixture(params=["victim", "link_victim", "graph_victim"])
def model(request):
    return request.getfixturevalue(request.param)


def query_for(card, x):
    pairs = np.stack([np.arange(len(x)), np.arange(len(x))[::-1]]) if card.task == "link" else None
    return Query(x, pairs=pairs, batch=np.arange(len(x)) // 2 if card.task == "graph" else None)


def test_validate_refuses_only_what_is_outside_the_cards_range_at_no_cost(model):
    with local_transport(model, defense=["validate"]) as transport:
        low, high = np.float32(transport.card.feature_range)
        x = np.linspace([low] * transport.card.features, high, 4, dtype="f4")
        spent = len(transport.send(query_for(transport.card, x), "edges of the range")[0].labels)
        for outside in (np.nextafter(high, high + 1), low - 1):
            x[2, 1] = outside
            with pytest.raises(Invalid, match=rf"x\[2\]\[1\] is {outside!s}, outside the feature range"):
                transport.send(query_for(transport.card, x), "outside")
        assert transport.usage().queries == spent


def test_validate_allows_ids_and_its_slack(victim):
    with local_transport(victim, defense=["validate"], defenses={"validate": {"slack": 0.5}}) as transport:
        transport.send(Query(nodes=np.arange(3)), "ids")
        transport.send(Query(np.full((1, 64), -0.5, "f4")), "within")
        with pytest.raises(Invalid, match=r"range -0\.5 to 1\.5"):
            transport.send(Query(np.full((1, 64), 1.6, "f4")), "beyond")


def test_served_probabilities_are_cut_and_rounded_and_keep_their_labels(model):
    def ask(**policy):
        with local_transport(model, output="probs", **policy) as transport:
            x = np.random.default_rng(0).random((200, transport.card.features), "f4")
            return transport.send(query_for(transport.card, x), "a")[0]

    true, coarse = ask(), ask(defense=["round", "top-k"], defenses={"top-k": {"k": 2}})
    kept = true.probs * (true.probs >= np.sort(true.probs)[:, [-2]])
    assert np.isin(coarse.probs, np.float32(np.arange(11) / 10)).all() and not coarse.probs[kept == 0].any()
    np.testing.assert_allclose(coarse.probs, kept / kept.sum(1, keepdims=True), atol=0.1001)
    assert (coarse.labels == true.labels).all() and (coarse.probs.argmax(1) == true.labels).all()


@pytest.mark.parametrize(("decimals", "classes"), [(0, 3), (1, 2), (1, 50), (5, 7)])
def test_rounding_keeps_the_sum_and_a_single_winner(decimals, classes):
    probs = np.random.default_rng(0).dirichlet([5] * classes, 2000).astype("f4")
    probs[0] = 1 / classes
    rounded = build_defense("round", {"decimals": decimals}).publish(probs)
    assert all(len(str(value).partition(".")[2]) <= max(1, decimals) for value in np.unique(rounded))
    assert (np.round(rounded * 10**decimals).sum(1) == 10**decimals).all() and (rounded >= 0).all()
    assert ((rounded == rounded.max(1, keepdims=True)) == np.eye(classes)[probs.argmax(1)]).all()


def test_top_k_survives_ties_and_huge_logits():
    logits = np.float32([[0, 5, 5], [3e12, 1e12, 2e12]])
    cut = build_defense("top-k", {}).filter(Query(), logits, Context(0, b""))
    assert cut.dtype == np.float32 and np.exp(cut).tolist() == [[0, 1, 0], [1, 0, 0]]
