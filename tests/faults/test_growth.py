"""What one key, or a stranger, can make Redis and the server hold. `benchmarks.fleet` has a longer run."""

import re

import numpy as np
import psutil

from gmlaas_server.evidence import MAX_ITEMS, MEMORY
from gmlaas_shared.protocol import codec

RECEIPTS = 10


def held(direct):
    """Bytes under each of Redis's keys."""
    return {name.decode(): direct.memory_usage(name, samples=0) for name in direct.scan_iter()}


def test_the_latest_receipts_are_always_kept_whatever_else_arrives(launch, victim, store, direct):
    server = launch("--model", victim, "--redis", store.url, GMLAAS_MAX_RECEIPTS=RECEIPTS)
    client, other = server.client(), server.client()
    for number in range(3 * RECEIPTS):
        assert client.ask([0], number).is_success
        assert all(other.ask([0], f"{number}-{each}").is_success for each in range(2))
        assert client.ask([0]).is_success and client.ask([-1], f"refused {number}").status_code == 422
        assert client.ask([0], max(0, number - RECEIPTS + 1)).is_success
        assert client.spent() == 2 * (number + 1)

    # One that is forgotten is paid for again. It is never free.
    assert client.ask([0], 0).is_success and client.spent() == 6 * RECEIPTS + 1
    lives = [direct.ttl(name) for name in held(direct) if "receipt" in name]
    assert lives and all(23 * 3600 < life <= 24 * 3600 for life in lives)


def test_receipts_fingerprints_and_records_level_off(launch, victim, store, direct):
    flags = "--model", victim, "--redis", store.url, "--rate", "off"
    server = launch(*flags, "--defense", "tests.faults.saboteurs:Hoards", GMLAAS_MAX_RECEIPTS=RECEIPTS)
    client, random, process = server.client(), np.random.default_rng(0), psutil.Process(server.process.pid)

    def peaks():
        """Over enough new items to fill the fingerprints."""
        found = []
        for _ in range(MEMORY // MAX_ITEMS + 6):
            body, headers = codec.encode({}, "inputs", {"x": random.random((MAX_ITEMS, 64), "f4")}, "x")
            headers["idempotency-key"] = random.bytes(500).hex()
            client.post("/v2/models/digits/infer", content=body, headers=headers).raise_for_status()
            found.append(held(direct))
        kinds = {
            kind: max(sum(size for name, size in each.items() if kind in name) for each in found)
            for kind in (":receipt", ":seen", ":records", "gmlaas:")
        }
        return kinds | {"keys": max(map(len, found)), "server": process.memory_info().rss}

    first, second = peaks(), peaks()
    assert all(0 < second[kind] < 1.1 * first[kind] for kind in first), (first, second)
    assert second["server"] - first["server"] < 2**22  # half of what was sent in between
    standings = [each for key in server.admin.get("/admin/keys").json()["keys"] for each in key["suspicions"]]
    assert standings[0]["items"] > 2 * MEMORY and not standings[0]["flagged"]


def test_refused_requests_leave_nothing_but_counts(launch, defended, store, direct):
    server = launch("--model", defended, "--redis", store.url, "--defense", "decoy", "--defense", "prada")
    spent, slow, free = server.client(budget=1), server.client(rate="1/day"), server.client()
    for client in (spent, slow, free):
        client.ask([0], "used").raise_for_status()

    def refusals(number):
        stranger = server.client(f"gml_{number}")
        replies = [client.ask([number], number) for client in (stranger, spent, slow)]
        replies += [slow.ask([0, number], number), free.ask([number], "used"), free.ask([-number], number)]
        replies += [free.post(f"/v1/models/{number}/predict"), free.get(f"/{number}")]
        assert [reply.status_code for reply in replies] == [401, 429, 429, 413, 422, 422, 404, 404]

    def state():
        """An account's counts grow by digits and by the hour, so its kinds of field stand for its size."""
        server.admin.get("/admin/keys").raise_for_status()  # which waits for the counts to be written
        stored = held(direct)
        for account in direct.hvals("gmlaas:keys"):
            name = f"gmlaas:key:{account.decode()}"
            stored[name] = {re.sub(rb"^hour:\d+", b"hour", field) for field in direct.hkeys(name)}
        return stored, server.admin.get("/metrics").text.count("\n")

    refusals(1)
    before = state()
    for number in range(2, 30):
        refusals(number)
    assert state() == before
