"""The client against stand-ins for other people's servers."""

import json
import socket
import ssl
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from email.utils import formatdate

import numpy as np
import pytest
from tests.faults.standin import Clock, listening, reply

from gmlaas_attacker.transports.http import Hints, HttpTransport
from gmlaas_shared.errors import GmlaasError, ServerError
from gmlaas_shared.protocol import connection
from gmlaas_shared.protocol.connection import Connection
from gmlaas_shared.protocol.waiting import retry_after
from gmlaas_shared.query import Query

METADATA = {"inputs": [{"name": "x", "shape": [-1, 2]}], "outputs": [{"name": "out", "datatype": "FP32"}]}
QUERY = Query(np.zeros((2, 2), "f4"))


def output(name, data):
    datatype = "INT64" if np.array(data).dtype.kind == "i" else "FP32"
    return reply({"outputs": [{"name": name, "datatype": datatype, "shape": np.shape(data), "data": data}]})


@pytest.fixture
def plain():
    """A JSON-only server with no card that gives `replies` in turn, and a transport to it."""
    replies, documents = [], {"/v2": {"extensions": []}, "/v2/models/m": METADATA}

    def respond(request):
        if request.method == "POST":
            return replies.pop(0)
        return reply(documents[request.path]) if request.path in documents else reply({}, 404)

    with listening(respond) as server, closing(Connection(server.url, "secret")) as link:
        transport = HttpTransport(link, "m", Hints(3, (0, 1)))
        server.requests.clear()
        yield link, transport, replies, server.requests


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
    assert [tensor["data"] for tensor in json.loads(received[0].body)["inputs"]] == [[0, 0, 0, 0], []]


def test_waits_follow_retry_after_and_keep_the_idempotency_key(plain, monkeypatch):
    _, transport, replies, received = plain
    clock = Clock.of_the_client(monkeypatch)
    replies += [
        reply({}, 429, Retry_After=7),
        reply({}, 503, Retry_After=2),
        reply({}, 429, Retry_After=formatdate(clock.time() + 39, usegmt=True)),
        output("labels", [0, 2]),
    ]
    answer, cost = transport.send(QUERY, "k")
    assert (answer.labels.tolist(), clock.waits, cost.requests, cost.throttled) == ([0, 2], [7, 2, 30], 4, 37)
    assert {request.headers["idempotency-key"] for request in received} == {"k"}


@pytest.mark.parametrize("zone", ["UTC0", "EST5", "JST-9"])
@pytest.mark.parametrize(
    "date", ["Tue, 14 Nov 2023 22:14:20 GMT", "Tuesday, 14-Nov-23 22:14:20 GMT", "Tue Nov 14 22:14:20 2023"]
)
def test_every_form_of_http_date_is_in_utc(monkeypatch, zone, date):
    Clock.of_the_client(monkeypatch)
    try:
        with monkeypatch.context() as local:
            local.setenv("TZ", zone)
            time.tzset()
            assert retry_after(date) == 60
    finally:
        time.tzset()


def test_answers_keep_to_the_kind_of_the_first(plain):
    _, transport, replies, _ = plain
    replies += [output("out", [[0.2, 0.7, 0.1]] * 2), output("labels", [0, 2])]
    transport.send(QUERY, "k")
    with pytest.raises(ServerError, match=r"scores of shape \[2, 3\]"):
        transport.send(QUERY, "k")


def test_a_connection_is_kept_until_the_server_closes_it():
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as server:

        def serve(requests):
            with listener.accept()[0] as client:
                for _ in range(requests):
                    client.recv(4096)
                    client.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 1\r\n\r\n7")

        with closing(Connection(f"http://127.0.0.1:{listener.getsockname()[1]}", None)) as link:
            for requests in (3, 1):
                served = server.submit(serve, requests)
                assert [link.json("GET", "/") for _ in range(requests)] == [7] * requests
                served.result()


def test_the_deadline_covers_a_kept_connection_and_spares_the_next_request(monkeypatch):
    monkeypatch.setattr(connection, "REPLY_SECONDS", 1)
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as server:

        def serve():
            for _ in range(2):
                with listener.accept()[0] as client:
                    client.recv(4096)
                    client.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 1\r\n\r\n7")
                    while client.recv(4096):  # and answer no more
                        pass

        server.submit(serve)
        with closing(Connection(f"http://127.0.0.1:{listener.getsockname()[1]}", None)) as link:
            assert link.json("GET", "/") == 7
            with pytest.raises(ServerError, match="did not finish its reply within 1 s"):
                link.json("GET", "/")
            assert link.json("GET", "/") == 7


def test_the_deadline_covers_a_request_that_is_never_read(monkeypatch):
    monkeypatch.setattr(connection, "REPLY_SECONDS", 0.3)
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        closing(Connection(f"http://127.0.0.1:{listener.getsockname()[1]}", None)) as link,
    ):
        began = time.monotonic()
        with pytest.raises(ServerError, match="did not finish its reply"):
            link.json("POST", "/", "x" * 2**25)
        assert time.monotonic() - began < 10


@pytest.fixture
def tls(tmp_path):
    """A server's context, whose certificate is in `server.pem`."""
    pem = tmp_path / "server.pem"
    request = "req -x509 -newkey ed25519 -nodes -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1,IP:127.0.0.2"]
    subprocess.run(
        ["openssl", *request.split(), *names, "-keyout", pem, "-out", pem], check=True, capture_output=True
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem)
    return context


def test_https_checks_the_certificate_before_it_sends_the_key(tls, tmp_path, monkeypatch):
    with listening(lambda request: reply(len(request.body)), tls=tls) as server:
        with pytest.raises(ServerError, match="certificate verify failed"):
            Connection(server.url, "secret").json("GET", "/")
        assert not server.requests
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "server.pem"))
        with closing(Connection(f"{server.url}/under/", "secret")) as link:
            assert link.json("POST", "/v2", "x" * 10**6) == 10**6 + 2
        assert [(r.path, r.headers["authorization"]) for r in server.requests] == [
            ("/under/v2", "Bearer secret")
        ]


def drip(request):
    yield b"HTTP/1.1 200 OK\r\nX-Slow: "
    for _ in range(1000):
        time.sleep(0.02)
        yield b"x"


@pytest.mark.parametrize("bypass", ["127.0.0.2", ""], ids=["the server", "the proxy"])
def test_https_that_drips_is_cut_off_too(tls, tmp_path, monkeypatch, bypass):
    with listening(drip) as proxy, listening(drip, "127.0.0.2", tls) as server:
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "server.pem"))
        monkeypatch.setenv("https_proxy", proxy.url.replace("//", "//user:word@"))
        monkeypatch.setenv("no_proxy", bypass)
        monkeypatch.delenv("NO_PROXY", raising=False)
        monkeypatch.setattr(connection, "REPLY_SECONDS", 1)
        began = time.monotonic()
        with (
            closing(Connection(server.url, "secret")) as link,
            pytest.raises(ServerError, match="within 1 s"),
        ):
            link.json("GET", "/")
        assert time.monotonic() - began < 10
    logins = [request.headers["proxy-authorization"] for request in proxy.requests]
    assert (len(server.requests), logins) == ((1, []) if bypass else (0, ["Basic dXNlcjp3b3Jk"]))
