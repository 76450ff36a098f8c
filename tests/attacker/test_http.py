"""The client against stand-ins for other people's servers."""

import json
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from gmlaas_attacker import connection
from gmlaas_attacker.connection import Connection
from gmlaas_attacker.http import Hints, HttpTransport
from gmlaas_shared.errors import GmlaasError, ServerError
from gmlaas_shared.query import Query

METADATA = {"inputs": [{"name": "x", "shape": [-1, 2]}], "outputs": [{"name": "out", "datatype": "FP32"}]}
QUERY = Query(np.zeros((2, 2), "f4"))


def output(name, data):
    datatype = "INT64" if np.array(data).dtype.kind == "i" else "FP32"
    return 200, {}, {"outputs": [{"name": name, "datatype": datatype, "shape": np.shape(data), "data": data}]}


@pytest.fixture
def plain():
    """A JSON-only server with no card that gives `replies` in turn, and a transport to it."""
    replies, received = [], []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            document = {"/v2": {"extensions": []}, "/v2/models/m": METADATA}.get(self.path)
            self.answer(200 if document else 404, {}, document)

        def do_POST(self):
            received.append((self.headers, json.loads(self.rfile.read(int(self.headers["content-length"])))))
            self.answer(*(replies.pop(0) if len(replies) > 1 else replies[0]))

        def answer(self, status, headers, document):
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(json.dumps(document).encode())

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            with closing(Connection(f"http://127.0.0.1:{server.server_port}", "secret")) as link:
                yield link, HttpTransport(link, "m", Hints(3, (0, 1))), replies, received
        finally:
            server.shutdown()


def test_a_missing_card_is_made_from_metadata_and_hints(plain):
    link, transport, _, _ = plain
    assert (transport.card.features, transport.card.output, transport.usage()) == (2, "probs", None)
    with pytest.raises(GmlaasError, match="give --classes and --feature-range"):
        HttpTransport(link, "m")


@pytest.mark.parametrize(
    "form", [lambda p: p, np.log, lambda p: np.log(p) + 7], ids=["probs", "log", "logits"]
)
def test_scores_of_any_kind_become_probabilities(plain, form):
    _, transport, replies, received = plain
    probs = np.array([[0.2, 0.7, 0.1], [0.5, 0.2, 0.3]])
    replies.append(output("out", form(probs).tolist()))
    answer, _ = transport.send(QUERY, "k")
    np.testing.assert_allclose(answer.probs, probs, atol=1e-6)
    assert answer.labels.tolist() == [1, 0]
    assert [tensor["data"] for tensor in received[0][1]["inputs"]] == [[0, 0, 0, 0], []]


def test_waits_follow_retry_after_and_keep_the_idempotency_key(plain, monkeypatch):
    _, transport, replies, received = plain
    monkeypatch.setattr(connection.time, "sleep", (waits := []).append)
    past = {"Retry-After": "Wed, 21 Oct 2015 07:28:00 GMT"}
    replies += [
        (429, {"Retry-After": "7"}, {}),
        (503, {"Retry-After": "2"}, {}),
        (429, past, {}),
        output("labels", [0, 2]),
    ]
    answer, cost = transport.send(QUERY, "k")
    assert (answer.labels.tolist(), waits, cost.requests, cost.throttled) == ([0, 2], [7, 2, 0], 4, 7)
    assert {headers["idempotency-key"] for headers, _ in received} == {"k"}


@pytest.mark.parametrize(
    ("reply", "cause", "attempts"),
    [
        (output("labels", [0]), r"expected labels of shape \[2\]", 1),
        (output("labels", [0, 3]), "outside 0 to 2", 1),
        (output("out", [[0.5, 0.5]] * 2), r"scores of shape \[2, 3\]", 1),
        ((200, {}, "hello"), "malformed answer", 1),
        ((200, {}, "x" * 2000), "over 1000 bytes", 1),
        ((307, {"Location": "/elsewhere"}, {}), "not followed", 1),
        ((500, {}, {"error": "broken\n\x1b[2J"}), r"500: broken\[2J$", 1),
        ((429, {"Retry-After": "0"}, {}), "still throttled", 4),
    ],
)
def test_a_broken_server_gets_a_clear_error(plain, monkeypatch, reply, cause, attempts):
    _, transport, replies, received = plain
    monkeypatch.setattr(connection, "MAX_REPLY_BYTES", 1000)
    monkeypatch.setattr(connection, "MAX_THROTTLES", 3)
    replies.append(reply)
    with pytest.raises(ServerError, match=cause):
        transport.send(QUERY, "k")
    assert len(received) == attempts
