"""Two replicas on one Redis, behind nginx with the shipped configuration."""

import re
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import psutil
import pytest
import redis
from benchmarks.stack import ROOT, RedisServer, compose_settings, nginx
from tests.faults.processes import ADMIN_KEY, Caller

import gmlaas
from gmlaas_server.settings import exact_settings
from gmlaas_shared.datasets import stored_dataset

pytestmark = [pytest.mark.redis, pytest.mark.nginx]
PREDICT, THRESHOLD = "/v1/models/digits/predict", 301
POLICY = {
    "GMLAAS_RATE": "off",
    "GMLAAS_FLIP_AFTER": THRESHOLD,
    "GMLAAS_FLIP_PROB": 1,
    "GMLAAS_DEFENSE": "decoy",
    "GMLAAS_DEFENSES": '{"decoy": {"action": "log"}}',
}


class Fleet:
    def __init__(self, url, replicas):
        self.url, self.replicas, self.admin = url, replicas, Caller(url, ADMIN_KEY)

    def client(self, key=None, **limits):
        return Caller(self.url, key or self.replicas[0].new_key(**limits))

    def served(self):
        pages = [replica.admin.get("/metrics").text for replica in self.replicas]
        return np.array([sum(map(float, re.findall(r"\ngmlaas_queries_total\S* (.+)", p))) for p in pages])

    @contextmanager
    def sharing_the_work(self):
        before = self.served()
        yield
        shares = self.served() - before
        assert shares.min() > 0.1 * shares.sum()


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis"), *compose_settings()) as running:
        yield running.url


@pytest.fixture(scope="module")
def fleet(launch_for_module, defended, shared, tmp_path_factory):
    replicas = [launch_for_module("--model", defended, "--redis", shared, **POLICY) for _ in range(2)]
    with nginx(tmp_path_factory.mktemp("front") / "nginx", [each.url for each in replicas]) as url:
        yield Fleet(url, replicas)


@pytest.fixture(scope="module")
def single(launch_for_module, defended, shared, fleet):
    """The same policy and secret, with a store of its own."""
    secret = redis.from_url(shared).hget("gmlaas:meta", "secret").decode()
    return launch_for_module("--model", defended, GMLAAS_SECRET=secret, **POLICY)


def test_200_clients_get_exactly_the_budget(fleet):
    key = fleet.client(budget=1000).key

    def drain(number):
        size, rows = 1 + number % 3, 0
        with fleet.client(key) as client:
            while size and rows <= 1000:
                if (reply := client.ask([0] * size)).is_success:
                    rows += len(reply.json()["labels"])
                else:
                    assert reply.json()["type"] == "urn:gmlaas:budget-spent"
                    size -= 1
        return rows

    with fleet.sharing_the_work(), ThreadPoolExecutor(200) as pool:
        assert sum(pool.map(drain, range(200))) == 1000
    assert [replica.client(key).spent() for replica in fleet.replicas] == [1000, 1000]


def test_a_rate_is_shared_not_doubled(fleet):
    client = fleet.client(rate="40/day")
    with fleet.sharing_the_work():
        assert [client.ask([0]).status_code for _ in range(50)] == [200] * 40 + [429] * 10


def test_flipping_starts_at_the_same_row_and_with_the_same_labels(fleet, single, victim):
    data = stored_dataset(victim)
    truth = gmlaas.load_model(victim)(data.x, data.edge_index).argmax(1).numpy()[:600]

    def labels(client):
        with ThreadPoolExecutor(16) as pool:
            replies = pool.map(client.ask, np.arange(600).reshape(-1, 3).tolist())
            return np.concatenate([reply.json()["labels"] for reply in replies])

    front, lone = fleet.client(), single.client()
    with fleet.sharing_the_work():
        assert (labels(front) == truth).sum() == (labels(lone) == truth).sum() == THRESHOLD
        assert (labels(front) == labels(lone)).all()


def test_suspicion_follows_a_single_servers_step_for_step(fleet, single, victim):
    data, random = stored_dataset(victim), np.random.default_rng(0)
    real = data.x[data.test[:120]].numpy()
    rows = np.concatenate([real[:20], random.normal(size=(20, 64))])

    def standing(server, client):
        own, keys = client.get("/v1/usage").json()["id"], server.admin.get("/admin/keys").json()["keys"]
        ((found,),) = [key["suspicions"] for key in keys if key["id"] == own]
        return found["items"], found["level"], found["flagged"], found["why"]

    def history(server):
        client = server.client()
        for row in rows:
            for _ in range(3):  # the other replica must know that it is not new
                client.post(PREDICT, json={"x": [row.tolist()]}).raise_for_status()
            yield standing(server, client)

    def items_after_a_crowd(server):
        client = server.client()
        with ThreadPoolExecutor(16) as pool:
            bodies = [{"x": [row]} for row in real.tolist() * 2]
            assert all(pool.map(lambda body: client.post(PREDICT, json=body).is_success, bodies))
        return standing(server, client)[0]

    with fleet.sharing_the_work():
        steps = list(history(fleet))
        assert steps == list(history(single)) and [steps[19][2], steps[-1][2]] == [False, True]
        assert items_after_a_crowd(fleet) == items_after_a_crowd(single) > 100  # a few look alike


def test_nginx_passes_what_a_replica_takes_and_keeps_its_connection(launch, victim, tmp_path):
    replica, limit = launch("--model", victim), exact_settings().max_body_bytes

    def peers():
        return {each.raddr for each in psutil.Process(replica.process.pid).net_connections() if each.raddr}

    with nginx(tmp_path / "nginx", [replica.url]) as url:
        client, before = Caller(url, replica.new_key()), peers()
        assert all(client.ask([0], retry).is_success for retry in (None, "a", None))
        assert len(peers() - before) == 1
        assert client.post(PREDICT, content=bytes(limit)).json()["type"].startswith("urn:gmlaas")
        assert str(client.get("/admin", follow_redirects=True).url) == f"{url}/admin/"


@pytest.mark.parametrize(("retry", "status"), [("mine", 200), (None, 502)])
def test_a_replica_that_dies_after_charging_is_never_paid_twice(
    launch, victim, store, tmp_path, retry, status
):
    flags = "--model", victim, "--redis", store.url
    doomed, other = launch(*flags, "--defense", "tests.faults.saboteurs:Dies"), launch(*flags)
    with nginx(tmp_path / "nginx", [doomed.url, other.url]) as url:
        client = Caller(url, other.new_key())
        assert client.ask([0, 1], retry).status_code == status
        assert doomed.wait() == -signal.SIGKILL and client.spent() == 2
        assert all(client.ask([0]).is_success for _ in range(4))


def test_nginx_gives_up_on_a_frozen_replica(launch, victim, store, tmp_path, monkeypatch):
    site, count = re.subn(r"(proxy_read_timeout) \S+;", r"\1 2s;", (ROOT / "deploy/nginx.conf").read_text())
    assert count == 1
    (tmp_path / "deploy").mkdir()
    (tmp_path / "deploy/nginx.conf").write_text(site)
    monkeypatch.setattr("benchmarks.stack.ROOT", tmp_path)
    frozen, other = (launch("--model", victim, "--redis", store.url) for _ in range(2))
    with nginx(tmp_path / "nginx", [frozen.url, other.url]) as url:
        client = Caller(url, other.new_key())
        frozen.signal(signal.SIGSTOP)
        assert client.ask([0, 1], "mine").is_success
        assert "timed out" in (tmp_path / "nginx/error.log").read_text()
        frozen.signal(signal.SIGCONT)
        assert frozen.client(client.key).ask([0]).is_success and client.spent() == 3


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM], ids=lambda ending: ending.name)
def test_retriable_requests_do_not_notice_a_replica_ending(launch, victim, store, tmp_path, ending):
    replicas = [launch("--model", victim, "--redis", store.url) for _ in range(2)]
    with nginx(tmp_path / "nginx", [each.url for each in replicas]) as url:
        fleet = Fleet(url, replicas)
        client = fleet.client()

        def ask(number):
            if number == 150:
                assert fleet.served().all()
                replicas[0].signal(ending)
            return client.ask([0, 1], number).status_code

        with ThreadPoolExecutor(8) as pool:
            assert set(pool.map(ask, range(400))) == {200}
        replicas[0].wait()
        assert client.spent() == 800
