"""A server without Redis that is stopped, killed, or out of disk space."""

import signal
import stat

import psutil
import pytest

import gmlaas

pytestmark = pytest.mark.skipif(not psutil.LINUX, reason="needs prlimit")


def first_key(server):
    return (server.folder / f".gmlaas/client-{server.port}.key").read_text().strip()


def keys(server):
    return {key["name"]: key for key in server.admin.get("/admin/keys").json()["keys"]}


def test_keys_counts_flags_receipts_and_marks_last(launch, victim, tmp_path, wait_for):
    flags = "--model", victim, "--defense", "tests.server.plugins:Odd", "--defense", "dawn"
    server = launch(*flags)
    client, stolen = server.client(first_key(server)), server.client(name="stolen")
    labels = client.ask(range(1, 1500, 2), "once").json()
    assert keys(server)["first"]["suspicions"][0]["flagged"]

    def verified():
        return [each.name for each in gmlaas.verify(victim, victim, state_dir=tmp_path / ".gmlaas")]

    new = server.client(name="new")  # which also saves all before it
    assert verified() == ["first"]
    stored = [tmp_path / ".gmlaas/stores", *(tmp_path / ".gmlaas/stores").iterdir()]
    assert {stat.S_IMODE(path.stat().st_mode) for path in stored} == {0o700, 0o600}
    assert not any(client.key.encode() in path.read_bytes() for path in stored[1:])
    server.admin.post(f"/admin/keys/{keys(server)['stolen']['id']}/revoke").raise_for_status()
    before = keys(server)
    server.kill()

    server = launch(*flags)
    assert keys(server) == before and first_key(server) == client.key and "warning" not in server.log
    assert server.client(client.key).ask(range(1, 1500, 2), "once").json() == labels
    assert [server.client(each.key).ask([0]).status_code for each in (new, stolen)] == [200, 401]
    server.signal(signal.SIGTERM)
    server.wait()
    for log in (tmp_path / ".gmlaas/stores").glob("*.sqlite-*"):  # as in a backup of the file alone
        log.unlink()

    # Nothing but time saves a count, and a second server has its own keys.
    server, other = launch(*flags), launch(*flags)
    assert [keys(server)[name]["queries"] for name in ("first", "new")] == [750, 1]
    assert [*keys(other)] == ["first"] and first_key(other) != client.key
    server.client(new.key).ask(range(1000)).raise_for_status()
    wait_for(lambda: "new" in verified())
    server.kill()
    assert keys(launch(*flags))["new"]["queries"] == 1001


def test_with_a_full_disk_it_gives_nothing_away_and_recovers(launch, victim, wait_for):
    client = (server := launch("--model", victim)).client(name="client")
    process, unlimited = psutil.Process(server.process.pid), psutil.RLIM_INFINITY
    process.rlimit(psutil.RLIMIT_FSIZE, (4096, unlimited))  # room for the log alone
    assert server.admin.post("/admin/keys").status_code == 503
    assert client.ask([0]).status_code == client.get("/v2/health/ready").status_code == 503
    assert "cannot write" in server.log

    process.rlimit(psutil.RLIMIT_FSIZE, (unlimited, unlimited))
    wait_for(lambda: client.ask([0]).is_success)
    assert client.spent() == 1 and "Traceback" not in server.log
