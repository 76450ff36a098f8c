"""Connections that pipeline, half close, break off or ask for another protocol."""

import signal
import socket
import struct

import pytest
from tests.faults.raw import get, post

CLOSE = "Connection: close\r\n"
H2C = "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABkAAQCAAAAAAIAAAAA\r\n"


@pytest.fixture(scope="module")
def replica(launch_for_module, victim):
    yield (server := launch_for_module("--model", victim, GMLAAS_RECEIVE_SECONDS=1.5))
    assert "Traceback" not in server.log


@pytest.fixture
def client(replica):
    with replica.client() as made:
        yield made


def test_a_short_pipeline_is_answered_in_order(replica, client, raw):
    sent = (post(client.key) + get("/nowhere") + post("made-up")) * 10 + get(fields=CLOSE)
    assert raw(replica, sent).statuses() == [200, 404, 401] * 10 + [200]
    assert client.spent() == 10


def test_a_long_pipeline_is_cut_off_and_only_its_answers_are_charged(replica, client, raw):
    assert raw(replica, post(client.key) * 100 + get(fields=CLOSE)).statuses() == [200] * 33 + [400]
    assert client.spent() == 33


@pytest.mark.parametrize("length", [20, -1], ids=["head", "body"])
def test_a_slow_request_behind_a_whole_one_is_dropped(replica, client, raw, length):
    assert raw(replica, get() + post(client.key)[:length]).statuses() == [200, 408]


@pytest.mark.parametrize("cut", [0, 5])
def test_a_request_to_upgrade_is_served_as_it_is(replica, client, raw, cut):
    sent = post(client.key, H2C) * 2 + get(fields=CLOSE)
    first = len(post(client.key, H2C)) - cut
    connection = raw(replica, sent[:first])
    client.get("/v2/health/live")  # by now the server has read that much
    connection.socket.sendall(sent[first:])
    assert connection.statuses() == [200] * 3 and client.spent() == 2


BROKEN = {
    "garbage": b"garbage\r\n\r\n",
    "a bad chunk": get(fields="Transfer-Encoding: chunked\r\n") + b"garbage\r\n",
    "a tunnel": b"CONNECT / HTTP/1.1\r\n\r\n",
}


@pytest.mark.parametrize("after", BROKEN.values(), ids=BROKEN)
def test_a_whole_request_is_answered_before_what_follows_is_refused(replica, client, raw, after):
    assert raw(replica, post(client.key) + after).statuses() == [200, 400]
    assert client.spent() == 1


def test_a_client_that_stops_sending_gets_what_it_pays_for(launch, victim, store, raw):
    client = (server := launch("--model", victim, "--redis", store.url)).client()
    whole, cut = post(client.key), post(client.key)[:-1]
    store.process.send_signal(signal.SIGSTOP)  # so that no answer is ready before the end is seen
    connections = [raw(server, sent) for sent in (cut, whole, whole + cut, whole * 2)]
    for each in connections:
        each.socket.shutdown(socket.SHUT_WR)
    assert connections[0].statuses() == [] and client.get("/v2/health/live").is_success
    store.process.send_signal(signal.SIGCONT)
    assert [each.statuses() for each in connections[1:]] == [[200], [200], [200, 200]]
    assert client.spent() == 4 and "Traceback" not in server.log


def test_a_pipeline_whose_client_is_gone_logs_no_error(launch, victim, store, raw, wait_for):
    client = (server := launch("--model", victim, "--redis", store.url)).client()
    store.process.send_signal(signal.SIGSTOP)  # so that no answer is ready before the reset
    connection = raw(server, post(client.key) * 3)
    client.get("/v2/health/live")  # by now the server has read them
    connection.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    connection.socket.close()
    client.get("/v2/health/live")
    store.process.send_signal(signal.SIGCONT)
    wait_for(client.spent)
    assert client.get("/v2/health/live").is_success and "Traceback" not in server.log


@pytest.mark.parametrize(("length", "status"), [(60_000, 200), (70_000, 431)])
def test_headers_that_come_with_their_body_are_limited_too(replica, client, raw, length, status):
    assert raw(replica, post(client.key, f"Padding: {'a' * length}\r\n")).reply()[0] == status
    assert client.spent() == (status == 200)
