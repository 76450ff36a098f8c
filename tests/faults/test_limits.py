"""Overload, and clients that are slow, huge or past a limit."""

import re
import resource
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from gmlaas_server.defenses.decoy import Decoy
from gmlaas_shared.protocol import codec, jsontext

PREDICT, INFER = "/v1/models/digits/predict", "/v2/models/digits/infer"
SMALL, MIB = b'{"nodes": [0]}', 2**20
HEADROOM = 1024 * MIB  # that the capped server may take beyond its size at rest


def head(key, length=None):
    framing = "Transfer-Encoding: chunked" if length is None else f"Content-Length: {length}"
    fields = f"Host: x\r\nAuthorization: Bearer {key}\r\n{framing}\r\nExpect: 100-continue"
    return f"POST {PREDICT} HTTP/1.1\r\n{fields}\r\n\r\n".encode()


def spread(length):
    """32 node ids in so many bytes."""
    return (b'{"nodes": [' + b",".join([b"0".ljust(length // 32 - 2)] * 32) + b"]}").ljust(length)


def binary(**tensors):
    body, headers = codec.encode({}, "inputs", tensors, tensors)
    return {"content": body, "headers": headers}


def graph(nodes, edges):
    random = np.random.default_rng(0)
    return binary(x=random.random((nodes, 64), "f4"), edge_index=random.integers(nodes, size=(2, edges)))


def others_are_served(server):
    with server.client() as other:
        assert other.get("/v2/health/live").is_success and other.get("/v2/health/ready").is_success
        assert other.ask([0]).is_success and other.post(INFER, **graph(12, 30)).is_success


@pytest.fixture(scope="module")
def narrow(launch_for_module, victim, link_victim):
    limits = {"GMLAAS_MAX_QUEUE": 8, "GMLAAS_MAX_BODY_BYTES": MIB, "GMLAAS_MAX_QUEUE_BYTES": 4 * MIB}
    return launch_for_module("--model", victim, "--model", link_victim, **limits)


@pytest.mark.parametrize(("length", "share", "unit"), [(200, 4, "requests"), (MIB, 2, "bytes")])
def test_a_key_that_stalls_gets_half_the_queue_and_then_503(narrow, raw, length, share, unit):
    client = narrow.client()
    stalled = []
    for _ in range(share):
        stalled.append(raw(narrow, head(client.key, length)))
        assert stalled[-1].is_admitted()
    status, wait, problem = raw(narrow, head(client.key, length)).reply()  # with its body unsent
    assert (status, wait) == (503, "1") and unit in problem["detail"]
    others_are_served(narrow)
    for each in stalled:
        each.socket.sendall(spread(length))
        assert len(each.reply()[2]["labels"]) == 32
    assert client.ask([0]).is_success and client.spent() == 32 * share + 1


def test_many_keys_cannot_overfill_the_queue_and_leaving_frees_it(narrow, raw, wait_for):
    crowd = [raw(narrow, head(narrow.new_key(), len(SMALL))) for _ in range(12)]
    assert sum(each.is_admitted() for each in crowd) == 7
    client = narrow.client()
    assert client.ask([0]).status_code == 503 and client.get("/v2/health/ready").is_success
    for each in crowd:
        each.socket.close()
    wait_for(lambda: client.ask([0]).is_success)
    assert client.spent() == 1


def test_a_chunked_body_counts_against_the_queue_as_it_grows(narrow, raw):
    key = narrow.new_key()
    stalled = [raw(narrow, head(key, MIB - 1000)) for _ in range(2)]
    assert all(each.is_admitted() for each in stalled)
    chunked = raw(narrow, head(key))
    assert chunked.is_admitted()
    chunked.socket.sendall(b"1000\r\n" + b" " * 0x1000 + b"\r\n")
    assert chunked.reply()[0] == 503


def test_a_request_that_never_arrives_is_dropped(launch, victim, raw):
    server = launch("--model", victim, GMLAAS_RECEIVE_SECONDS=1.5)
    start = head(server.new_key(), 100)
    kept = raw(server, b"GET /v2/health/live HTTP/1.1\r\nHost: x\r\n\r\n")
    assert kept.reply()[0] == 200
    for slow in [raw(server, sent) for sent in (b"", start[:40], start + b"{")]:
        status, _, problem = slow.reply()
        assert status == 408 and "1.5 seconds" in problem["detail"] and slow.socket.recv(1) == b""
    kept.socket.sendall(b"GET /v2/health/live HTTP/1.1\r\nHost: x\r\n\r\n")  # resting is not being slow
    assert kept.reply()[0] == 200


def test_endless_headers_are_refused(narrow, raw):
    endless = raw(narrow, b"GET /v2 HTTP/1.1\r\nPadding: ".ljust(64 * 1024, b"a"))
    others_are_served(narrow)
    endless.socket.sendall(b"a")
    assert endless.reply()[0] == 431


def test_metric_labels_do_not_come_from_clients(narrow):
    with narrow.client() as client:
        for number in range(5):
            assert client.post(f"/v1/models/made-up-{number}/predict", content=SMALL).status_code == 404
            assert client.get(f"/made-up-{number}").status_code == 404
    text = narrow.admin.get("/metrics").text
    assert 'reason="not-found"' in text and "made-up" not in text


def hold_large_work():
    """In the server: large parses and scorings note their start, and wait for as long as `hold` exists.

    The latest JSON of over a kilobyte notes where it was parsed.
    """

    def wait():
        with Path("started").open("a") as notes:
            notes.write("!")
        while Path("hold").exists():
            time.sleep(0.01)

    def evidence(self, queries, secret, real=Decoy.evidence):
        if queries[0].edges.size > MIB:
            wait()
        return real(self, queries, secret)

    def pieces(text, real=jsontext._pieces):
        for number, piece in enumerate(real(text)):
            assert len(piece) <= 64 * 1024  # which bounds how long the GIL is held
            if number == 100:
                wait()
            yield piece

    def cut_out_arrays(body, real=jsontext._cut_out_arrays):
        Path("parsed").write_text(
            "loop" if threading.current_thread() is threading.main_thread() else "thread"
        )
        return real(body)

    Decoy.evidence, jsontext._pieces, jsontext._cut_out_arrays = evidence, pieces, cut_out_arrays


@pytest.fixture(scope="module")
def capped(launch_for_module, defended):
    """The default limits and `decoy`, under a memory cap."""
    server = launch_for_module("--model", defended, "--defense", "decoy", prepare=hold_large_work)
    others_are_served(server)
    resting = int(re.search(r"VmData:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1])
    resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (resting * 1024 + HEADROOM,) * 2)
    (server.folder / "started").touch()
    return server


def started(server):
    return len((server.folder / "started").read_text())


def filled(start, item, end):
    """A body of just under the limit."""
    return {"content": start + item * ((64 * MIB - len(start + end)) // len(item)) + end}


LONG_ROW = b"[" + b",".join([b"0.5".ljust(200)] * 64) + b"]"
HUGE = {
    "64 MiB of JSON": (PREDICT, lambda: filled(b'{"x": [', LONG_ROW + b",", LONG_ROW + b"]}")),
    "a million edges": (INFER, lambda: graph(5000, 10**6)),
}


@pytest.mark.parametrize(("path", "build"), HUGE.values(), ids=HUGE)
def test_others_are_served_while_a_keys_huge_requests_are_worked_on(capped, wait_for, path, build):
    client, sent, before, hold = capped.client(), build(), started(capped), capped.folder / "hold"
    hold.touch()
    with ThreadPoolExecutor(2) as pool:
        try:
            huge = [pool.submit(client.post, path, **sent) for _ in range(2)]
            wait_for(lambda: started(capped) > before)
            others_are_served(capped)
            assert capped.client().post(INFER, **graph(10_000, 1000)).is_success  # which needs a thread too
            assert started(capped) == before + 1 and not any(each.done() for each in huge)
        finally:
            hold.unlink()
    assert [each.result().status_code for each in huge] == [200] * 2


def test_long_json_is_parsed_in_a_thread_and_as_much_binary_in_the_loop(capped):
    client, rows = capped.client(budget=1), np.zeros((3000, 64), "f4")

    def where(path, **sent):
        assert client.post(path, **sent).status_code == 429
        return (capped.folder / "parsed").read_text()

    entry = {"name": "x", "datatype": "FP32", "shape": rows.shape, "data": rows.tolist()}
    body, headers = codec.encode({"id": "a" * 2000}, "inputs", {"x": rows}, ["x"])
    assert where(PREDICT, json={"x": rows[:12].tolist()}) == "loop"
    assert where(PREDICT, json={"x": rows.tolist()}, headers={codec.HEADER_LENGTH: "2"}) == "thread"
    assert where(INFER, content=body, headers=headers) == "loop"
    assert where(INFER, json={"inputs": [entry]}) == "thread"


def test_a_spent_key_gets_no_large_graph_scored_but_may_retry(capped):
    client, sent = capped.client(budget=1000), graph(1000, 600_000)
    retriable = sent | {"headers": sent["headers"] | {"Idempotency-Key": "first"}}
    first, before = client.post(INFER, **retriable).raise_for_status(), started(capped)
    assert client.post(INFER, **sent).json()["type"] == "urn:gmlaas:budget-spent"
    assert started(capped) == before
    assert client.post(INFER, **retriable).content == first.content and client.spent() == 1000


def lying(shape):
    return {"json": {"inputs": [{"name": "x", "datatype": "FP32", "shape": shape, "data": [0]}]}}


PAST_A_LIMIT = {
    "chunked": (PREDICT, lambda: {"content": (b" " * MIB for _ in range(65))}, 413, "67108864 bytes"),
    "nodes": (INFER, lambda: graph(20_001, 0), 413, "20001 nodes"),
    "ids": (INFER, lambda: binary(nodes=np.zeros(8 * 10**6, "i8")), 413, "limit is 20000"),
    "ids in JSON": (PREDICT, lambda: filled(b'{"nodes": [', b"0,", b"0]}"), 413, "limit is 20000"),
    "edges": (INFER, lambda: graph(2, 10**6 + 1), 413, "1000001 edges"),
    "narrow ids": (INFER, lambda: binary(nodes=np.zeros(63 * MIB, "u1")), 413, "nodes has too many values"),
    "a made-up shape": (INFER, lambda: lying([2**31 - 1] * 2), 422, "has shape"),
    "objects": (PREDICT, lambda: filled(b'{"x": [', b"{},", b"{}]}"), 413, "besides lists"),
    "empty rows": (PREDICT, lambda: {"content": b'{"x": [' + b"[]," * MIB + b"[]]}"}, 422, "0 features"),
    "deep lists": (PREDICT, lambda: filled(b'{"x": ', b"[", b"]}"), 422, "only numbers"),
    "deep objects": (PREDICT, lambda: {"content": b'{"x":' * 1025 + b"0" + b"}" * 1025}, 422, "depth"),
}


@pytest.mark.parametrize(("path", "build", "status", "cause"), PAST_A_LIMIT.values(), ids=PAST_A_LIMIT)
def test_a_request_past_a_limit_is_refused_under_a_memory_cap(capped, path, build, status, cause):
    with capped.client() as client:
        reply = client.post(path, **build())
        assert reply.status_code == status and cause in reply.json()["detail"]
        assert client.ask([0]).is_success and client.spent() == 1


def test_too_many_pairs_are_refused(narrow):
    with narrow.client(rate="off") as client:
        reply = client.post("/v2/models/links/infer", **binary(pairs=np.zeros((2, 20_001), "i8")))
    assert reply.status_code == 413 and "limit is 20000" in reply.json()["detail"]


def test_a_crowd_of_the_largest_bodies_stays_under_the_cap(capped, raw):
    crowd = [raw(capped, head(capped.new_key(), 64 * MIB)) for _ in range(20)]  # more than the cap in all
    admitted = [each for each in crowd if each.is_admitted()]
    assert len(admitted) == 3 and {each.reply()[0] for each in crowd if each not in admitted} == {503}
    body = SMALL.ljust(64 * MIB)
    for each in admitted:
        each.socket.sendall(body[:-1])
    others_are_served(capped)
    for each in admitted:
        each.socket.sendall(body[-1:])
    assert [each.reply()[0] for each in admitted] == [413] * 3
