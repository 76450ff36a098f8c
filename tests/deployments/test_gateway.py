"""A folder from `gmlaas import URL`, taken like any other."""

import logging
import threading
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from scipy.special import softmax
from tests.deployments.gcn import tensor
from tests.deployments.upstream import logits_of, message, standing_in
from tests.faults.standin import reply

import gmlaas
from gmlaas.cli import app
from gmlaas.trials.hosting import local_transport
from gmlaas_server.backends import remote
from gmlaas_shared import errors
from gmlaas_shared.datasets import stored_dataset
from gmlaas_shared.models.folder import load_untrusted, read_info
from gmlaas_shared.query import Query

X, EDGES = tensor("x", "FP32", -1, 64), tensor("edge_index", "INT64", 2, -1)
SECRET = "sk-0123456789-secret"


@pytest.fixture(scope="module")
def logits(victim):
    return logits_of(victim)


@pytest.fixture(scope="module")
def graph(victim):
    return stored_dataset(victim).graph.query()


@pytest.fixture(scope="module")
def query(graph):
    return graph.neighbourhood(0, 2, 12)


@pytest.fixture
def imported(victim, logits, tmp_path):
    """Start an upstream and import its model. Returns the upstream, with nothing received, and the folder."""
    with ExitStack() as stack:

        def start(answer=lambda given: {"scores": logits(given)}, inputs=(X, EDGES), needs=None, **options):
            server = stack.enter_context(standing_in(answer, list(inputs), needs=needs or {}))
            gmlaas.import_deployment(
                server.url, model="m", out=tmp_path / "m", **{"dataset": victim} | options
            )
            server.during_import, server.received = server.received, []
            return server, tmp_path / "m"

        yield start


def test_it_answers_as_the_upstream_does_and_counts_what_it_sends(imported, victim, logits, graph, query):
    server, folder = imported(lambda given: {"out": softmax(logits(given), 1), "h": given["x"]})
    assert read_info(folder).notes["accuracy"] == read_info(victim).notes["accuracy"]
    expected = softmax(logits(query.arrays()), 1)
    with local_transport(folder, output="probs") as key:
        np.testing.assert_allclose(key.send(query, "a")[0].probs, expected, atol=1e-6)
        aimed = Query(query.x, query.edges, targets=np.array([5, 0]))
        np.testing.assert_allclose(key.send(aimed, "b")[0].probs, expected[[5, 0]], atol=1e-6)
        assert (len(server.received), key.usage().queries) == (2, 14)
        by_id = key.send(Query(nodes=np.array([7, 3])), "c")[0]
        np.testing.assert_allclose(by_id.probs, softmax(logits(graph.arrays()), 1)[[7, 3]], atol=1e-6)

    server.received.clear()
    network = gmlaas.load_model(folder)
    network(**stored_dataset(folder).graph.arrays())
    network(torch.from_numpy(query.x), torch.from_numpy(query.edges))
    assert [len(each["x"]) for each in server.received] == [network.witness.rows, 12]
    assert network.queries_sent == network.witness.rows + 12
    with pytest.raises(errors.Unsupported, match="only names a server"):
        load_untrusted(folder)


def test_a_refused_request_never_reaches_the_upstream(imported, query):
    server, folder = imported()
    with local_transport(folder, budget=11, defense=["validate"]) as key:
        for refused, refusal in [
            (query, errors.BudgetSpent),
            (Query(query.x[:, :9]), errors.Invalid),
            (Query(query.x[:1] + 9), errors.Invalid),
        ]:
            with pytest.raises(refusal):
                key.send(refused, "a")
    assert not server.received


FAILURES = {
    "500": reply({"error": f"CUDA error in layer conv2, with {SECRET}"}, 500),
    "400": reply({"error": SECRET}, 400),
    "401": reply({"error": SECRET}, 401),
    "429": reply({}, 429, Retry_After=5),
    "redirect": reply({}, 307, Location="/v2/models/m/infer"),
    "hangs up": [],
    "no HTTP": [f"{SECRET}\r\n\r\n".encode()],
    "cut short": [b"HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\n{}"],
    "a page": reply(f"<html>{SECRET}".encode()),
    "too long": reply(b" " * 2**24),
    "too few rows": message({"scores": np.zeros((11, 10), "f4")}, True),
    "NaN": message({"scores": np.full((12, 10), np.nan, "f4")}, True),
    "another output": message({SECRET: np.zeros((12, 10), "f4")}, False),
}


def test_a_failure_returns_the_budget_and_tells_the_client_nothing(imported, query, monkeypatch, caplog):
    monkeypatch.setenv("GMLAAS_UPSTREAM_M_HEADERS", f"Authorization: Bearer {SECRET}")
    server, folder = imported(needs={"authorization": f"Bearer {SECRET}"})
    with local_transport(folder, budget=12) as key:
        for name, failure in FAILURES.items():
            server.routes["infer"] = failure
            with pytest.raises(errors.BadGateway) as caught:
                key.send(query, "same")
            assert str(caught.value) == "the model's server failed; the request cost no budget", name
            assert key.usage().remaining == 12
        server.routes.clear()
        assert len(key.send(query, "same")[0].labels) == 12 and key.usage().remaining == 0
    assert "answered 500: CUDA error in layer conv2, with [key]" in caplog.text
    assert "<html>[key]" in caplog.text and SECRET[:8] not in caplog.text


def test_a_slow_upstream_gives_504_and_the_rate_stays_spent(imported, query):
    (server, folder), released = imported(), threading.Event()
    server.routes["infer"] = lambda: released.wait() and []
    with local_transport(folder, upstream_seconds=0.05, rate="12/day") as key:
        try:
            with pytest.raises(errors.GatewayTimeout):
                key.send(query, "a")
        finally:
            released.set()
        assert key.usage().queries == 0
        with pytest.MonkeyPatch.context() as patch, pytest.raises(InterruptedError):
            patch.setattr("time.sleep", lambda seconds: (_ for _ in ()).throw(InterruptedError))
            key.send(query, "b")
        assert key.usage().throttled == 1


def test_credentials_stay_out_of_the_folder(imported, query, monkeypatch):
    needs = {"x-api-key": SECRET, "host": "m.example.com"}
    with pytest.raises(errors.ServerError, match=r"403.*--header or GMLAAS_UPSTREAM_M_HEADERS"):
        imported(needs=needs)
    _, folder = imported(needs=needs, headers=[f"{name}: {value}" for name, value in needs.items()])
    assert not any(SECRET.encode() in file.read_bytes() for file in folder.iterdir())
    with pytest.raises(errors.BadSetting, match="GMLAAS_UPSTREAM_M_HEADERS='x-api-key: VALUE'"):
        local_transport(folder).__enter__()
    monkeypatch.setenv("GMLAAS_UPSTREAM_M_HEADERS", f"X-API-Key: {SECRET}")
    with local_transport(folder) as key:
        assert len(key.send(query, "a")[0].labels) == 12


def test_an_upstream_of_labels_is_guarded_and_what_needs_more_is_refused(imported, logits, query):
    server, folder = imported(lambda given: {"predictions": logits(given).argmax(1).astype("i4")})
    gmlaas.defend(folder, "guard", seed=2**40)
    assert sum(len(each["x"]) for each in server.received) <= 64  # the witness
    with local_transport(folder, defense=["guard"]) as key:
        assert key.send(query, "a")[0].labels.tolist() == logits(query.arrays()).argmax(1).tolist()
    for policy in ({"output": "probs"}, {"defense": ["round"]}, {"defense": ["prada"]}):
        with pytest.raises(errors.Unsupported, match=r"only labels|weights"):
            local_transport(folder, **policy).__enter__()
    with pytest.raises(errors.Unsupported, match="weights"):
        gmlaas.defend(folder, "reprogram")


def test_a_changed_model_is_noticed_and_a_stopped_one_can_still_be_scored(
    imported, logits, monkeypatch, caplog
):
    server, folder = imported()
    monkeypatch.setattr(remote, "CHECK_SECONDS", -1)
    with local_transport(folder) as key:
        key.send(ids := Query(nodes=np.array([0])), "a")
        server.answer = lambda given: {"scores": -logits(given)}
        with pytest.raises(errors.BadGateway):
            key.send(ids, "b")
    with pytest.raises(errors.BadModel, match="no longer gives the answers"):
        gmlaas.load_model(folder)
    server.routes["infer"] = []
    assert len(gmlaas.load_model(folder)(**stored_dataset(folder).graph.arrays())) == 1797
    assert "cannot check that the model is unchanged" in caplog.text


def test_a_large_graph_goes_as_neighbourhoods_with_the_same_answers(imported, logits, graph):
    server, folder = imported(max_nodes=1000)
    assert max(len(each["x"]) for each in server.during_import) <= 1000
    np.testing.assert_allclose(gmlaas.load_model(folder).logits, logits(graph.arrays()), atol=1e-4)
    with local_transport(folder) as key:
        assert key.card.limits.max_nodes == 1000


def test_a_link_model_with_one_score(imported, link_victim):
    logits, pairs = logits_of(link_victim), tensor("edge_label_index", "INT64", 2, -1)

    def answer(given):
        return {
            "out": softmax(logits(dict(zip(["x", "edge_index", "pairs"], given.values(), strict=True))), 1)[
                :, 1
            ]
        }

    with pytest.raises(errors.BadSetting, match="give --task link"):
        imported(answer, [X, EDGES, pairs])
    _, folder = imported(answer, [X, EDGES, pairs], dataset=link_victim)
    query = stored_dataset(folder).graph.query().neighbourhood(0, 2)
    with local_transport(folder, output="probs") as key:
        assert key.card.hosted_nodes == 0
        np.testing.assert_allclose(
            key.send(query, "a")[0].probs, softmax(logits(query.arrays()), 1), atol=1e-5
        )


def test_a_model_of_one_graph_at_a_time_with_edge_features_and_values(imported, tmp_path):
    random, sizes = np.random.default_rng(0), np.full(30, 3)
    x, attr = random.random((90, 2), "f4"), random.random((30, 1), "f4")
    edges, y = np.arange(90).reshape(30, 3).T[:2], x.reshape(30, -1).sum(1) + attr[:, 0]
    np.savez(
        tmp_path / "sums.npz", x=x, edge_index=edges, edge_attr=attr, batch=np.arange(30).repeat(sizes), y=y
    )
    inputs = [tensor("x", "FP32", -1, 2), EDGES, tensor("bonds", "FP32", -1, 1)]

    def answer(given):
        return {"out": np.array([given["x"].sum() + given["bonds"][:1].sum()])}

    server, folder = imported(answer, inputs, dataset=tmp_path / "sums.npz")
    graphs = stored_dataset(folder).graph.take(torch.tensor([4, 2]))
    with local_transport(folder) as key:
        np.testing.assert_allclose(key.send(graphs.query(), "a")[0].values[:, 0], y[[4, 2]], rtol=1e-5)
        assert len(server.received) == 2
    network = gmlaas.load_model(folder)
    np.testing.assert_allclose(graphs.logits(network)[:, 0], y[[4, 2]], rtol=1e-5)
    assert network.queries_sent == network.witness.rows


def test_import_refuses_what_it_would_serve_wrongly(imported, logits, tmp_path):
    for answer, inputs, cause in [
        (lambda given: {"out": np.roll(logits(given), 1, 1)}, [X, EDGES], "--classes 9,0,1"),
        (lambda given: {"out": logits(given)[:, :4]}, [X, EDGES], r"scores of shape \[1797, 10\]"),
        (
            lambda given: {"logits": logits(given), "label": logits(given).argmin(1)},
            [X, EDGES],
            "--output label",
        ),
        (None, [tensor("x", "FP32", -1, 7), EDGES], "x takes 7 features, but digits has 64"),
        (None, [tensor("x", "INT64", -1, 64), EDGES], "whole numbers"),
        (None, [X, EDGES, tensor("edge_attr", "FP32", -1, 3)], "have no edge_attr"),
    ]:
        with pytest.raises(gmlaas.GmlaasError, match=cause):
            imported(answer, inputs)
        assert not (tmp_path / "m").exists()


def test_the_command_says_what_it_found(victim, logits, tmp_path, capsys, caplog):
    random = np.random.default_rng(0)

    def noisy(given):
        return {"out": logits(given) + random.normal(size=(len(given["x"]), 10))}

    with standing_in(noisy, [X, EDGES]) as server, caplog.at_level(logging.WARNING):
        command = ["import", server.url, "--dataset", str(victim), "--out", str(tmp_path / "m")]
        for extra, cause in [([], "give --model"), (["--model", "m", "--weights", "w.pt"], "not for a URL")]:
            with pytest.raises(errors.BadSetting, match=cause):
                app([*command, *extra], standalone_mode=False)
        app([*command, "--model", "m"], standalone_mode=False)
    shown = "".join(capsys.readouterr())
    assert "It takes x, edge_index, and returns logits in out." in shown
    assert "different answers to the same request" in shown + caplog.text
