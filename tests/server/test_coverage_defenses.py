"""PRADA and ADAGE, which remember what a key has asked."""

import shutil

import numpy as np
import pytest
from scipy.stats import shapiro

import gmlaas
from gmlaas.trials.hosting import local_transport
from gmlaas_server.defense_parts.communities import communities
from gmlaas_server.defense_parts.storage import open_defense
from gmlaas_server.defenses import Context
from gmlaas_server.defenses.prada import WIDTH, lowest_w
from gmlaas_server.inference.predictor import Predictor
from gmlaas_shared.datasets import stored_dataset
from gmlaas_shared.datasets.traffic import RealTraffic
from gmlaas_shared.query import Query


@pytest.fixture(scope="module")
def fitted(tmp_path_factory, victim, link_victim, graph_victim):
    folders = {}
    for task, model in {"node": victim, "link": link_victim, "graph": graph_victim}.items():
        folders[task] = shutil.copytree(model, tmp_path_factory.mktemp("adage") / task)
        gmlaas.defend(folders[task], "adage", seed=0, device="cpu")
    return folders


def plain(folder):
    return Predictor(gmlaas.load_model(folder), stored_dataset(folder))


def report(transport):
    (key,) = transport._loop.run_until_complete(transport._service.store.reports())
    return key


def test_prada_tests_the_distances_to_the_nearest_earlier_query_of_the_class():
    """The first query of each class is at the origin, and each later one on an axis of its own."""
    lengths = np.random.default_rng(0).normal(10, 1, 125)
    table = np.zeros((125, WIDTH), "<f4")
    table[:, 0], later = np.arange(125) % 2, np.arange(2, 125)
    table[later, later // 2] = lengths[2:]
    assert lowest_w(table[:100].tobytes()) == 1  # too few to test
    assert lowest_w(table.tobytes()) == pytest.approx(shapiro(lengths[2:]).statistic)


def test_prada_catches_small_steps_from_seeds_and_leaves_real_nodes_alone(victim):
    model, random = plain(victim), np.random.default_rng(0)
    real = model.data.x[model.data.test].numpy()[random.permutation(300)]
    steps = np.repeat(real[:150], 2, axis=0) + random.normal(0, 0.01, real.shape).astype("f4")
    for x, low, high in [(real, 1, 1), (steps, 0, 0.25)]:
        with local_transport(victim, defense=["prada"], device="cpu") as transport:
            early = transport.send(Query(x[:50]), "early")[0].labels
            assert (early == model.logits(Query(x[:50])).argmax(1)).all()
            labels = transport.send(Query(x), "late")[0].labels
            assert (
                report(transport).flagged == (x is steps) and "prada: " in report(transport).suspicions[0].why
            )
            assert report(transport).altered == (labels != model.logits(Query(x)).argmax(1)).sum()
            assert low <= (labels == model.logits(Query(x)).argmax(1)).mean() <= high
            assert (transport.send(Query(x[:50]), "early")[0].labels == early).all()


def test_pradas_projection_is_secret_and_never_mixed_with_that_of_format_1(victim):
    model = plain(victim)
    defense, query = open_defense(victim, "prada", {}, model), Query(nodes=np.arange(50))
    one, again, other = (
        np.frombuffer(b"".join(defense.records(query, Context(0, secret))), "<f4").reshape(-1, WIDTH)
        for secret in (b"one", b"one", b"other")
    )
    assert np.array_equal(one, again) and abs(np.corrcoef(one[:, 1:].flat, other[:, 1:].flat)[0, 1]) < 0.5
    assert set(one[:, 0]).isdisjoint(range(10))  # the classes of the older records


def test_adage_spares_one_community_and_punishes_all(fitted):
    model = plain(fitted["node"])
    narrow, broad = (Query(nodes=np.flatnonzero(communities(model.data) <= last)) for last in (0, 100))
    with local_transport(fitted["node"], defense=["adage"], device="cpu") as transport:
        agreements = [
            (transport.send(query, retry)[0].labels == model.logits(query).argmax(1)).mean()
            for query, retry in [(narrow, "a"), (broad, "b"), (narrow, "c"), (narrow, "a")]
        ]
    assert agreements[0] == agreements[3] > 0.8 and max(agreements[1:3]) < 0.05


def test_a_key_that_adage_harms_is_shown_as_flagged_until_it_is_cleared(fitted):
    with local_transport(fitted["node"], defense=["adage"], device="cpu") as transport:
        for nodes, flagged in [([0], False), (range(500), True)]:
            transport.send(Query(nodes=np.array(nodes)), str(nodes))
            key = report(transport)
            assert key.flagged == flagged == (key.altered > 0)
        assert "of its labels are wrong" in key.suspicions[0].why
        transport._loop.run_until_complete(transport._service.store.clear(key.id))
        assert report(transport).suspicions == [] and report(transport).altered == key.altered


@pytest.mark.parametrize("name", ["prada", "adage"])
@pytest.mark.parametrize("task", ["node", "link", "graph"])
def test_an_item_leaves_the_same_record_however_it_is_asked(fitted, task, name):
    model, context = plain(fitted[task]), Context(0, b"")
    defense, rows = open_defense(fitted[task], name, {}, model), model.data.test[::7][:20]
    traffic = RealTraffic(model.data, 3)
    together = model.data.graph.take(rows).query() if task == "graph" else traffic.by_id(rows.numpy())
    apart = {record for row in rows.tolist() for record in defense.records(traffic.whole(row), context)}
    assert len(records := set(defense.records(together, context))) > 1 and records <= apart
