"""A running server whose Redis dies, freezes, forgets or fills up."""

import select
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis
from benchmarks.stack import RedisServer, free_port
from tests.faults.raw import get, post

from gmlaas_server.metering.callers import FRESH_SECONDS
from gmlaas_server.metering.store import account_of

CROWD = 8


def is_ready(client):
    return client.get("/v2/health/ready").is_success


def assert_closed(client, store, retry=None):
    """Alive, not ready, and answering nothing."""
    with ThreadPoolExecutor() as pool:  # together, since each waits for a frozen Redis
        ready, reply = pool.submit(is_ready, client), client.ask([0], retry)
        assert client.get("/v2/health/live").is_success and not ready.result()
    assert (reply.status_code, reply.json()["type"]) == (503, "urn:gmlaas:unavailable")
    assert "retry-after" in reply.headers and str(store.port) not in reply.text


def test_killed_under_load_it_loses_no_acknowledged_charge(launch, victim, store, direct, wait_for):
    # A kill cannot show this: without it, a charge still outlives the process, but not a power cut.
    assert direct.config_get("appendfsync") == {"appendfsync": "always"}
    server = launch("--model", victim, "--redis", store.url, "--rate", "off")
    client, answered = server.client(), []

    def until_refused(name):
        with server.client(client.key) as own:
            for number in range(20_000):
                if not (reply := own.ask([0, 1, 2], retry := f"{name}-{number}")).is_success:
                    assert reply.status_code == 503
                    return retry
                answered.append(retry)
        raise AssertionError("it went on answering without Redis")

    for turn in range(3):
        enough = len(answered) + 100
        with ThreadPoolExecutor(CROWD) as pool:
            refused = pool.map(until_refused, [f"{turn}.{each}" for each in range(CROWD)])
            wait_for(lambda: len(answered) >= enough)  # noqa: B023
            store.kill()
        assert_closed(client, store)

        store.start()
        wait_for(lambda: is_ready(client))
        assert 3 * len(answered) <= client.spent() <= 3 * (len(answered) + CROWD)
        answered += refused
        assert all(client.ask([0, 1, 2], retry).is_success for retry in answered[-3 * CROWD :])
        assert client.spent() == 3 * len(answered)
    assert "Redis failed" in server.log and "Traceback" not in server.log


def test_frozen_it_times_out_and_a_late_charge_is_paid_once(launch, victim, store, wait_for):
    server = launch("--model", victim, "--redis", f"{store.url}?socket_timeout=2")
    client, other = server.client(), server.client(budget=50)
    client.ask([0]).raise_for_status()
    store.process.send_signal(signal.SIGSTOP)
    assert_closed(client, store, retry="late")

    store.process.send_signal(signal.SIGCONT)
    wait_for(lambda: is_ready(client))
    # The late reply must not be taken for this one's.
    assert '"budget";r=45' in other.ask(range(5)).headers["ratelimit"]
    assert client.ask([0], "late").is_success and client.spent() == 2


def test_frozen_it_keeps_few_waiting_and_made_up_keys_leave_room(
    launch, victim, store, direct, raw, wait_for
):
    server = launch("--model", victim, "--redis", f"{store.url}?socket_timeout=15", GMLAAS_MAX_QUEUE=8)
    client = server.client()
    client.ask([0]).raise_for_status()

    def left_waiting(requests, count):
        """The others get their 503 while these still wait."""
        crowd = {(each := raw(server, request)).socket: each for request in requests}
        wait_for(lambda: len(select.select(crowd, [], [], 0)[0]) >= len(crowd) - count)
        assert {crowd.pop(each).reply()[:2] for each in select.select(crowd, [], [], 0)[0]} == {(503, "1")}
        return crowd.values()

    direct.config_resetstat()
    store.process.send_signal(signal.SIGSTOP)
    time.sleep(FRESH_SECONDS)
    made_up = left_waiting([post(f"made-up-{number}") for number in range(12)], 4)
    known = left_waiting([post(client.key)] * 12, 2)
    probes = left_waiting([get("/v2/health/ready")] * 60, 49)  # as many as there are connections to spare
    store.process.send_signal(signal.SIGCONT)
    assert [each.reply()[0] for each in (*made_up, *known, *probes)] == [401] * 4 + [200] * (2 + 49)
    assert direct.info("commandstats")["cmdstat_hgetall"]["calls"] == 4 + 1


@pytest.mark.parametrize(
    ("setting", "value"), [("maxmemory", 1), ("min-replicas-to-write", 1)], ids=["full", "read-only"]
)
def test_refusing_writes_it_gives_nothing_away(launch, victim, store, direct, setting, value):
    client = (server := launch("--model", victim, "--redis", store.url)).client()
    client.ask([0]).raise_for_status()
    direct.config_set(setting, value)
    assert_closed(client, store)
    direct.config_set(setting, 0)
    assert is_ready(client) and client.ask([0]).is_success and client.spent() == 2
    assert direct.hget("gmlaas:meta", "secret").decode() not in server.log


@pytest.mark.redis
@pytest.mark.parametrize("probed", [True, False])
def test_after_a_failover_it_finds_the_new_primary(launch, victim, tmp_path, wait_for, probed):
    """The address is a link that moves, as a DNS name would. Open connections stay where they are."""
    address, sockets = tmp_path / "r", [tmp_path / "a", tmp_path / "b"]
    flags = "--save", "", "--repl-diskless-sync-delay", "0", "--unixsocket"
    with (
        RedisServer(tmp_path / "old", *flags, "../a") as old,
        RedisServer(tmp_path / "new", *flags, "../b", "--replicaof", "127.0.0.1", str(old.port)) as new,
    ):
        address.symlink_to(sockets[0])
        client = (server := launch("--model", victim, "--redis", f"unix://{address}")).client()
        with ThreadPoolExecutor(CROWD) as pool:  # opens several connections
            assert all(pool.map(is_ready, [client] * 4 * CROWD))
        client.ask([0]).raise_for_status()
        primary = redis.from_url(new.url)
        wait_for(lambda: primary.hget(f"gmlaas:key:{account_of(client.key)}", "queries") == b"1")

        primary.replicaof("NO", "ONE")
        redis.from_url(old.url).replicaof("127.0.0.1", free_port())  # so it never learns of later keys
        address.unlink()
        address.symlink_to(sockets[1])
        assert not is_ready(client) if probed else client.ask([0]).status_code == 503
        assert client.ask([0]).is_success and client.spent() == 2 and server.client().ask([0]).is_success
        with ThreadPoolExecutor(CROWD) as pool:
            assert all(pool.map(is_ready, [client] * 4 * CROWD))


def test_it_is_not_ready_while_a_script_may_not_run_a_command(launch, victim, store, direct):
    direct.execute_command("ACL SETUSER gmlaas on >password ~gmlaas:* +@all -@dangerous")
    flags = "--model", victim, "--redis", store.url.replace("//", "//gmlaas:password@"), "--defense", "dawn"
    client = (server := launch(*flags)).client()
    assert server.log.count("Redis denies INFO") == 1
    for command in ("time", "evalsha", "eval", "expire", "rename", "zadd"):
        direct.execute_command(f"ACL SETUSER gmlaas -{command}")
        assert not is_ready(client) and command in server.log.lower().splitlines()[-1]
        direct.execute_command(f"ACL SETUSER gmlaas +{command}")
        assert is_ready(client) and client.ask([0], command).is_success
    assert direct.keys("*probe*") == direct.keys("*nobody*") == []

    direct.execute_command("ACL SETUSER gmlaas -time")
    with pytest.raises(AssertionError, match="error: cannot use Redis: it does not let scripts run TIME"):
        launch(*flags)


def test_an_evicting_redis_is_refused_at_the_start_and_later(launch, victim, store, direct, wait_for):
    client = launch("--model", victim, "--redis", store.url).client()
    direct.config_set("maxmemory-policy", "volatile-lru")
    wait_for(lambda: client.ask([0]).status_code == 503)  # with no probe to notice it
    assert_closed(client, store)
    with pytest.raises(AssertionError, match="error: cannot use Redis: its maxmemory-policy is volatile-lru"):
        launch("--model", victim, "--redis", store.url)
    direct.config_set("maxmemory-policy", "noeviction")
    assert is_ready(client) and client.ask([0]).is_success


def test_a_forgotten_script_or_a_dropped_connection_goes_unnoticed(launch, victim, store, direct):
    client = launch("--model", victim, "--redis", store.url).client()
    for upset in (direct.ping, direct.script_flush, lambda: direct.client_kill_filter(_type="normal")):
        upset()
        client.get("/v2/health/live")  # by now the server has seen the connection close
        assert client.ask([0, 1]).is_success
    assert client.spent() == 6


@pytest.mark.redis
def test_with_snapshots_alone_it_waits_for_the_load_and_loses_later_charges(
    launch, victim, tmp_path, wait_for
):
    with RedisServer(tmp_path / "redis", "--rdbcompression", "no") as store:
        client, direct = launch("--model", victim, "--redis", store.url).client(), redis.from_url(store.url)
        client.ask([0]).raise_for_status()
        direct.mset({f"filler {number}": bytes(1024) for number in range(3000)})
        direct.save()
        client.ask([0]).raise_for_status()
        store.kill()

        store.start("--key-load-delay", "30000", "--loading-process-events-interval-bytes", "1024")
        assert_closed(client, store)
        assert direct.info("persistence")["loading"]
        direct.config_set("key-load-delay", 0)
        wait_for(lambda: is_ready(client))
        assert client.spent() == 1


@pytest.mark.redis
def test_back_empty_it_knows_no_key_and_regains_the_secret(launch, victim, tmp_path):
    with RedisServer(tmp_path / "redis", "--save", "") as store:
        flags = "--model", victim, "--redis", store.url, "--flip-after", 0
        client = (server := launch(*flags)).client()
        flipped = client.ask(range(200)).json()["labels"]
        store.kill()
        store.start()
        assert is_ready(client) and client.ask([0]).status_code == 401
        for each in (server, launch(*flags)):
            assert each.client().ask(range(200)).json()["labels"] == flipped


def test_a_server_does_not_start_without_its_redis(launch, victim):
    with pytest.raises(AssertionError, match="did not start: error: cannot use Redis"):
        launch("--model", victim, "--redis", f"redis://127.0.0.1:{free_port()}")
