"""The attack client against valid deployments that differ from gmlaas's own server."""

from contextlib import closing

import numpy as np
import pytest
from scipy.special import expit
from tests.deployments.gcn import tensor
from tests.deployments.upstream import standing_in
from tests.faults.standin import reply

import gmlaas
from gmlaas_attacker.transports.http import Hints, HttpTransport
from gmlaas_shared.protocol.connection import Connection
from gmlaas_shared.query import Query

X, EDGES = tensor("x", "FP32", -1, 3), tensor("edge_index", "INT64", 2, -1)
QUERY = Query(np.array([[0, 1, 0], [0, 0, 2], [3, 0, 0], [0, 4, 0]], "f4"), np.array([[0, 1, 2], [1, 2, 3]]))
SECRET = "sk-0123456789-secret"


def echo(given):
    return {"scores": next(iter(given.values())).astype("f4")}


def ask(server, query=QUERY, times=1, model="m", **hints):
    with closing(Connection(server.url, None)) as connection:
        transport = HttpTransport(connection, model, Hints(**{"classes": 3, "feature_range": (0, 4)} | hints))
        return transport.card, [transport.send(query, "k")[0] for _ in range(times)][-1]


def attack(url, out, **options):
    plan = {"classes": 3, "feature_range": (0, 1), "method": "random-graph", "budget": 20, "quiet": True}
    return gmlaas.attack(url, out=out, **plan | options)


LAYOUTS = {
    "numbered": ([tensor("edge_index__1", "INT64", 2, -1), tensor("x__0", "FP32", -1, 3)], "edge_index__1"),
    "nameless": ([tensor("INPUT__0", "FP16", -1, 3), tensor("INPUT__1", "INT32", 2, -1)], "INPUT__1"),
    "other words": ([tensor("atoms", "INT64", -1, 3), tensor("bonds", "UINT32", 2, -1)], "bonds"),
    "an edge a row": ([tensor("node_features", "FP64", -1, 3), tensor("edges", "INT64", -1, 2)], "edges"),
    "batching": ([tensor("x", "FP32", -1, -1, 3), tensor("edge_index", "INT64", -1, 2, -1)], "edge_index"),
}


@pytest.mark.parametrize("routes", [{}, {"v2": reply({}, 404)}], ids=["binary", "JSON"])
@pytest.mark.parametrize(("inputs", "edges"), LAYOUTS.values(), ids=LAYOUTS)
def test_inputs_are_sent_as_the_metadata_lists_them(inputs, edges, routes):
    with standing_in(echo, inputs, routes=routes) as server:
        card, answer = ask(server)
    assert (card.task, card.features, answer.labels.tolist()) == ("node", 3, [1, 2, 0, 1])
    sent = server.received[0][edges].squeeze()
    assert (sent if len(sent) == 2 else sent.T).tolist() == QUERY.edges.tolist()


@pytest.mark.parametrize(
    ("third", "task"), [(tensor("in__2", "INT64", -1), "graph"), (tensor("in__2", "INT64", 2, -1), "link")]
)
def test_the_task_follows_from_the_shapes(third, task):
    inputs = [third, tensor("in__1", "INT64", 2, -1), tensor("in__0", "FP32", -1, 3)]
    rows = {"batch": np.zeros(4, "i8")} if task == "graph" else {"pairs": np.array([[0], [3]])}
    with standing_in(lambda given: {"out": np.array([1])}, inputs) as server:
        card, answer = ask(server, Query(QUERY.x, QUERY.edges, **rows), classes=2)
    assert (card.task, answer.labels.tolist()) == (task, [1])
    assert server.received[0]["in__2"].tolist() == next(iter(rows.values())).tolist()


def test_inputs_that_cannot_be_told_are_listed_until_they_are_named():
    with standing_in(echo, [tensor("a", "INT64", -1, -1), tensor("b", "INT64", -1, -1)]) as server:
        with pytest.raises(gmlaas.GmlaasError, match=r"--input x=NAME.* a \(INT64 \[-1, -1\]\), b "):
            ask(server)
        assert ask(server, inputs={"x": "b"}, features=3)[1].labels.tolist() == [1, 2, 0, 1]
    assert server.received[0]["a"].shape == (2, 3)


def test_a_model_without_edges_gets_none_once_the_user_says_so():
    with standing_in(echo, [X]) as server:
        with pytest.raises(gmlaas.GmlaasError, match="unknown input"):
            ask(server)
        assert ask(server, inputs={"edge_index": ""})[1].labels.tolist() == [1, 2, 0, 1]


def test_edge_fields_reach_the_card_and_the_server():
    fields = [
        tensor("edge_attr", "FP32", -1, 2),
        tensor("edge_weight", "FP32", -1),
        tensor("edge_type", "INT32", -1),
    ]
    with standing_in(echo, [X, EDGES, *fields]) as server:
        with pytest.raises(gmlaas.GmlaasError, match="give --edge-types"):
            ask(server)
        card, _ = ask(server, Query(QUERY.x), edge_types=5)
    assert (card.edge_features, card.edge_range, card.edge_weights, card.edge_types) == (2, (0, 4), True, 5)
    assert server.received[0]["edge_attr"].shape == (0, 2)


LOGITS = np.array([-2, 0.25, 3, -0.5], "f4")


@pytest.mark.parametrize(
    "outputs",
    [
        {"score": expit(LOGITS)[:, None]},
        {"out": expit(LOGITS).astype("f2")},
        {"out": LOGITS},
        {"predictions": expit(LOGITS)[None, :, None]},
        {"log_probs": np.log(expit(LOGITS))},
        {"embedding": np.ones((4, 7), "f4"), "probability": expit(LOGITS)},
    ],
    ids=",".join,
)
def test_one_score_is_that_of_the_second_class(outputs):
    with standing_in(lambda given: outputs, [X, EDGES]) as server:
        answer = ask(server, classes=2)[1]
    assert answer.labels.tolist() == [0, 1, 1, 0]
    np.testing.assert_allclose(answer.probs[:, 1], expit(LOGITS), atol=1e-3)


@pytest.mark.parametrize(
    "outputs",
    [{"out": LOGITS > 0}, {"label": (LOGITS > 0).astype("i1"), "confidence": expit(abs(LOGITS))}],
    ids=",".join,
)
def test_two_labels_are_not_taken_for_scores(outputs):
    with standing_in(lambda given: outputs, [X, EDGES]) as server:
        answer = ask(server, classes=2)[1]
    assert (answer.labels.tolist(), answer.probs) == ([0, 1, 1, 0], None)


def test_logits_that_first_look_like_probabilities_are_not_misread_in_silence():
    replies = [abs(LOGITS) / 9, LOGITS] * 2
    with standing_in(lambda given: {"out": replies.pop(0)}, [X, EDGES]) as server:
        with pytest.raises(gmlaas.GmlaasError, match="give --returns"):
            ask(server, times=2, classes=2)
        assert ask(server, classes=2, returns="logits")[1].labels.tolist() == [1, 1, 1, 1]


def test_values_and_several_labels():
    with standing_in(lambda given: {"out": given["x"] - 1.5}, [X, EDGES]) as server:
        assert ask(server, kind="values")[1].values.tolist() == (QUERY.x - 1.5).tolist()
        assert ask(server, kind="labels")[1].labels.tolist() == (QUERY.x > 1.5).tolist()


@pytest.mark.parametrize(
    "hidden", [*(reply({}, status) for status in (400, 401, 403, 404, 405, 500, 502)), reply(b"<html>")]
)
def test_a_gateway_may_hide_every_route_but_inference(hidden):
    with standing_in(echo, [X, EDGES], routes={"v2": hidden, "models": hidden}) as server:
        assert ask(server)[1].labels.tolist() == [1, 2, 0, 1]
        server.routes["m"] = hidden
        assert ask(server, features=3)[1].labels.tolist() == [1, 2, 0, 1]


@pytest.mark.parametrize(("path", "model"), [("", "m/versions/2"), ("/v2/models/m/versions/2/infer", None)])
def test_a_version_is_named_by_the_model_or_the_url(tmp_path, path, model):
    with standing_in(echo, [X, EDGES], path="/v2/models/m/versions/2") as server:
        run = attack(server.url + path, tmp_path / "run", model=model)
    assert (run.status, run.card.name) == ("finished", "m")


def test_headers_are_sent_and_never_shown_or_kept(tmp_path, monkeypatch):
    with standing_in(echo, [X, EDGES], needs={"x-api-key": SECRET, "host": "m.example.com"}) as server:
        with pytest.raises(gmlaas.GmlaasError, match="403"):
            attack(server.url, tmp_path / "run", model="m")
        monkeypatch.setenv("GMLAAS_HEADERS", f"X-Api-Key: {SECRET}")
        options = {"model": "m", "headers": ["Host: m.example.com"]}
        assert attack(server.url, tmp_path / "run", **options).status == "finished"
        server.routes["infer"] = reply({"error": f"bad {SECRET}"}, 400)
        with pytest.raises(gmlaas.GmlaasError, match=r"bad \[key\]"):
            attack(server.url, tmp_path / "other", **options)
    assert not any(SECRET.encode() in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())


@pytest.mark.parametrize(
    "line", [SECRET, f"a: {SECRET}\r\nb: c", f"a b: {SECRET}", f"a: é{SECRET}", "Content-Length: 1"]
)
def test_a_bad_header_is_refused_and_not_repeated(tmp_path, line):
    with (
        standing_in(echo, [X, EDGES]) as server,
        pytest.raises(gmlaas.GmlaasError, match=r"^--header") as caught,
    ):
        attack(server.url, tmp_path / "run", model="m", headers=[line])
    assert SECRET not in str(caught.value)
