"""Changing keys and limiting them: on two replicas that share a Redis, and in the embedded store."""

import asyncio
import json
from collections import Counter
from contextlib import AsyncExitStack, closing
from datetime import UTC, datetime
from itertools import cycle

import httpx
import pytest
from tests.server.plugins import Odd

from gmlaas_server.http.app import create_app
from gmlaas_server.http.routes import v1
from gmlaas_server.limits import parse_rate
from gmlaas_server.metering import reports
from gmlaas_server.metering.accounts import account_of, month_of, new_key, next_month
from gmlaas_server.metering.meter import SCRIPT, Charge, _terms
from gmlaas_server.metering.store import Store
from gmlaas_server.service import Service
from gmlaas_server.settings import exact_settings
from gmlaas_server.stores.file import StoreFile
from gmlaas_server.stores.redisclient import lua
from gmlaas_shared.errors import Invalid

pytestmark = pytest.mark.anyio
ADMIN = {"Authorization": "Bearer admin"}
ODD = "tests.server.plugins:Odd"


class Picky(Odd, frozen=True):
    def check(self, query):
        if 99 in query.nodes:
            raise Invalid("not 99")


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(params=["embedded", pytest.param("redis", marks=pytest.mark.redis)])
def redis_or_none(request):
    return request.getfixturevalue("redis_url") if request.param == "redis" else None


class Fleet:
    """The operator uses the first replica and clients the last, so neither learns a change from memory."""

    def __init__(self, services, clients):
        self.services, self.clients, self.redis = services, clients, services[0].store._redis

    async def admin(self, path="", method="GET", body=None, status=None, **query):
        await self.services[-1].store.refusals.flush()
        reply = await self.clients[0].request(
            method, f"/admin/keys{path}", json=body, params=query, headers=ADMIN
        )
        assert reply.status_code == status if status else reply.is_success, reply.text
        return reply.json()

    async def create(self, **given):
        made = await self.admin("", "POST", given)
        return made["key"], f"/{made['id']}"

    async def get(self, key, path):
        return await self.clients[-1].get(path, headers={"Authorization": f"Bearer {key}"})

    async def ask(self, key, body, model="digits", retry="", client=None):
        body = body if isinstance(body, dict) else {"nodes": [*body]}
        headers = {"Authorization": f"Bearer {key}", "Idempotency-Key": retry}
        return await (client or self.clients[-1]).post(
            f"/v1/models/{model}/predict", json=body, headers=headers
        )

    async def status(self, *arguments, **options):
        return (await self.ask(*arguments, **options)).status_code

    async def names(self, **query):
        return [key["name"] for key in (await self.admin(**query))["keys"]]


@pytest.fixture
async def start(redis_or_none, victim):
    async with AsyncExitStack() as stack:

        async def start(**policy):
            settings = exact_settings(
                **{"model": [victim], "redis": redis_or_none, "device": "cpu", **policy}
            )
            services, clients = [Service(settings) for _ in range(2 if redis_or_none else 1)], []
            for service in services:
                await service.open()
                stack.push_async_callback(service.close)
                transport = httpx.ASGITransport(create_app(service, "admin"))
                clients.append(httpx.AsyncClient(transport=transport, base_url="http://server"))
            return Fleet(services, clients)

        yield start


async def test_a_monthly_budget_is_exact_renews_and_keeps_its_history(start):
    fleet = await start(budget="10/month")
    key, path = await fleet.create()
    asked = (fleet.status(key, [0, 1, 2], client=client) for client, _ in zip(cycle(fleet.clients), range(8)))
    assert Counter(await asyncio.gather(*asked)) == {200: 3, 429: 5}
    shown = await fleet.admin(path)
    assert (shown["status"], shown["remaining"], shown["limits"]["budget"]) == ("spent", 1, "10/month")
    assert sum(hour["refused"].get("budget-spent", 0) for hour in shown["hours"]) == 5

    (month,), account = shown["months"], f"gmlaas:key:{account_of(key)}"
    await fleet.redis.hdel(account, f"month:{month}")  # as if all of that had been long ago
    await fleet.redis.hset(account, mapping={"month:2020-01": 9, "hour:1": 9})
    assert (await fleet.status(key, range(10)), await fleet.status(key, [0])) == (200, 429)
    await fleet.admin(f"{path}/reset", "POST")
    assert (await fleet.status(key, range(10)), await fleet.status(key, [0])) == (200, 429)
    await fleet.admin(path, "PATCH", {"budget": "12/month"})
    assert (await fleet.status(key, [0, 1]), await fleet.status(key, [0])) == (200, 429)

    usage = (await fleet.get(key, "/v1/usage")).json()
    assert usage["months"] == {"2020-01": 9, month: 22} and usage["remaining"] == 0
    assert datetime.fromtimestamp(usage["renews"], UTC).strftime("%d %X") == "01 00:00:00"
    assert not {"trusted", "status", "hours"} & usage.keys()


async def test_the_script_and_python_agree_on_months(redis_or_none):
    store = Store(exact_settings(redis=redis_or_none))
    starts = [next_month(int(datetime(2023, 12, 9, tzinfo=UTC).timestamp()))]
    while len(starts) < 12 * 80:
        starts.append(next_month(starts[-1]))
    hours = [start // 3600 - before for start in starts for before in (0, 1)]
    script = lua("periods.lua") + "for i, hour in ipairs(ARGV) do ARGV[i] = month_field(hour) end return ARGV"
    assert await store._redis.eval(script, 0, *hours) == [f"month:{month_of(3600 * hour)}" for hour in hours]
    await store.close()


async def test_a_failed_request_returns_its_budget_but_not_its_rate_or_evidence(start, monkeypatch):
    fleet = await start(defense=[ODD])
    key, path = await fleet.create(budget="4/month", rate="6/day")

    async def fail(*arguments, **options):
        raise Invalid("the model failed")

    with monkeypatch.context() as patched:
        patched.setattr(fleet.services[-1]._models["digits"].backend, "logits", fail)
        assert await fleet.status(key, [0, 2, 4, 6]) == 422
    shown = await fleet.admin(path)
    assert (shown["remaining"], sum(shown["months"].values()), shown["suspicions"][0]["items"]) == (4, 0, 4)
    assert [(hour["queries"], hour["refused"]) for hour in shown["hours"]] == [(0, {"invalid": 1})]
    assert (await fleet.ask(key, range(3))).json()["type"] == "urn:gmlaas:throttled"


async def test_rotation_ends_the_old_secret_and_keeps_all_else(start):
    fleet = await start(defense=[ODD], flip_after=0, output="probs")
    secret, path = await fleet.create(budget=20)
    first = (await fleet.ask(secret, [1, 3, 5, 7], retry="a")).json()
    for _ in range(2):
        old, secret = secret, (await fleet.admin(f"{path}/rotate", "POST"))["key"]
        assert await fleet.status(old, [0]) == (await fleet.get(old, "/v1/usage")).status_code == 401
        assert (await fleet.ask(secret, [1, 3, 5, 7], retry="a")).json() == first
    usage = (await fleet.get(secret, "/v1/usage")).json()
    assert (f"/{usage['id']}", usage["remaining"]) == (path, 16)
    assert (await fleet.admin(path))["status"] == "flagged"
    await fleet.admin(f"{path}/revoke", "POST")
    assert await fleet.status(secret, [0]) == 401
    await fleet.admin(f"{path}/rotate", "POST", status=422)


async def test_expiry_and_models_hold_from_the_next_request(start, victim, link_victim):
    fleet, pair = await start(model=[victim, link_victim]), {"pairs": [[0], [1]]}
    key, path = await fleet.create(expires="30d")
    shown = await fleet.admin(path)
    assert shown["expires"] == shown["created"] + 30 * 86400 and await fleet.status(key, [0]) == 200

    await fleet.admin(path, "PATCH", {"models": ["links"]})
    assert (await fleet.status(key, [0]), await fleet.status(key, pair, "links")) == (404, 200)
    assert [card["name"] for card in (await fleet.get(key, "/v1/models")).json()["models"]] == ["links"]
    for route in ("/v1/models/digits", "/v2/models/digits"):
        assert (await fleet.get(key, route)).status_code == 404
    await fleet.admin(path, "PATCH", {"models": None})
    assert await fleet.status(key, [0]) == 200

    assert (await fleet.admin(path, "PATCH", {"expires": "0s"}))["status"] == "expired"
    for refused in (await fleet.ask(key, [0]), await fleet.get(key, "/v1/usage")):
        assert (refused.status_code, refused.json()["detail"]) == (401, "the API key has expired")
    assert (await fleet.admin(path, "PATCH", {"expires": "never"}))["queries"] == 3
    assert await fleet.status(key, [0]) == 200


async def test_a_trusted_key_is_never_judged_or_lied_to(start):
    defenses = ["tests.server.test_customers:Picky", "tests.server.plugins:Replaces"]
    fleet = await start(defense=defenses, flip_after=0, flip_prob=1)
    key, path = await fleet.create(trusted=True)
    nodes = list(range(1, 80, 2))
    logits = fleet.services[0]._models["digits"]._victim.predictor.logits
    true = logits(v1.decode({}, json.dumps({"nodes": nodes}).encode(), fleet.services[0].card("digits"))[0])

    async def is_true(retry=""):
        return (await fleet.ask(key, nodes, retry=retry)).json()["labels"] == true.argmax(1).tolist()

    assert await is_true("trusted") and await fleet.status(key, [99]) == 200
    shown = await fleet.admin(path)
    assert (shown["suspicions"], shown["altered"]) == ([], 0)

    for next_request in (lambda: fleet.status(key, [99]), is_true):
        assert (await fleet.admin(path, "PATCH", {"trusted": False}))["trusted"] is False
        assert await next_request() in (422, False)
        assert not await is_true("judged") and (await fleet.admin(path))["status"] == "flagged"
        assert (await fleet.admin(path, "PATCH", {"trusted": True}))["status"] == "active"
        assert await next_request() in (200, True)
        assert await is_true() and not await is_true("judged") and await is_true()
    await fleet.admin(path, "PATCH", {"trusted": False})
    assert await is_true("trusted") and not await is_true()


async def test_limits_change_one_at_a_time_and_read_as_they_were_given(start):
    fleet = await start(budget=50)
    key, path = await fleet.create(name="acme", rate="1000/day")
    limits = (await fleet.admin(path, "PATCH", {"burst": 2}))["limits"]
    assert limits == {"budget": "50", "rate": "1000/day", "burst": 2, "own": ["rate", "burst"]}
    assert [await fleet.status(key, range(rows)) for rows in (3, 2, 1)] == [413, 200, 429]
    shown = await fleet.admin(path, "PATCH", {"rate": None, "burst": None, "budget": "off"})
    assert shown["limits"] == {"budget": "off", "rate": "1000/s", "burst": 15000, "own": ["budget"]}
    assert (shown["name"], shown["queries"]) == ("acme", 2)
    bad = {
        "budget": "5/week",
        "burst": 0,
        "expires": "soon",
        "models": ["absent"],
        "trusted": 1,
        "name": None,
    }
    for field, value in bad.items():
        assert (await fleet.admin(path, "PATCH", {field: value}, status=422))["detail"].startswith(field)
    await fleet.admin("/absent", "PATCH", {}, status=404)
    await fleet.admin(sort="colour", status=422)
    for text in ("1/s", "60/min", "7/min", "3600/h", "1/day", "999999999999/day"):
        assert parse_rate(text).text == text


async def test_listings_follow_changes_and_read_no_other_key(start, monkeypatch):
    fleet = await start(defense=[ODD])
    keys = {name: await fleet.create(name=name, budget=4) for name in ("Dora", "abe", "cy", "Bea", "eve")}
    assert await fleet.names(offset=1, limit=2) == ["Bea", "cy"]
    assert await fleet.names(search="OR") == await fleet.names(search=keys["Dora"][1][1:]) == ["Dora"]
    assert await fleet.names(sort="recent", limit=1) == ["abe"]
    await fleet.ask(keys["abe"][0], [1, 3, 5, 7])
    await fleet.ask(keys["cy"][0], [0, 0, 0, 0])
    await fleet.ask(keys["eve"][0], [0])
    await fleet.ask(keys["eve"][0], [-1])
    await fleet.admin(keys["Bea"][1] + "/revoke", "POST")
    await fleet.admin(keys["Dora"][1], "PATCH", {"expires": "0s", "name": "Zed"})
    assert await fleet.names(sort="status") == ["abe", "cy", "Zed", "eve", "Bea"]
    assert await fleet.names(sort="recent") == ["Bea", "Zed", "eve", "abe", "cy"]
    assert await fleet.names(sort="refused", order="desc", limit=1) == ["eve"]
    assert await fleet.names(ids=f"{keys['eve'][1][1:]},absent,{keys['abe'][1][1:]}") == ["eve", "abe"]

    for name in ("gmlaas:changed", "gmlaas:used"):  # as if all of that had been long ago
        await fleet.redis.zadd(name, dict.fromkeys(await fleet.redis.zrange(name, 0, -1), 0))
    read, read_accounts = [], reports.read_accounts
    monkeypatch.setattr(
        reports, "read_accounts", lambda *given: read.extend(given[1]) or read_accounts(*given)
    )
    page = (await fleet.clients[0].get("/admin/keys?status=spent&limit=9", headers=ADMIN)).json()
    assert (page["total"], set(page["counts"].values())) == (1, {1})
    scrape = await fleet.clients[0].get("/metrics", headers=ADMIN)
    assert 'gmlaas_flagged_keys{model="digits"} 1.0' in scrape.text
    assert read == [account_of(keys["cy"][0])]


async def test_the_limit_on_work_counts_all_that_is_sent_once_another_key_is_in_use(start):
    fleet = await start(work_rate="1/day", max_nodes=100, max_edges=5000)
    (key, path), (other, _) = await fleet.create(), await fleet.create()
    graph = {"x": [[0.5] * 64] * 100, "edge_index": [[0] * 5000, [1] * 5000]}
    padded = graph | {"targets": [0]}
    assert [await fleet.status(key, padded) for _ in range(2)] == [200, 200]
    assert [await fleet.status(other, padded) for _ in range(2)] == [200, 429]  # the largest request fits
    refused = await fleet.ask(key, padded)
    assert "limit on work" in refused.json()["detail"] and int(refused.headers["retry-after"]) > 0
    assert await fleet.status(key, graph | {"targets": [*range(6)]}) == 200  # its queries pay for it all
    assert (await fleet.admin(path))["queries"] == 8


async def test_the_total_rate_holds_over_all_keys_and_is_shared_fairly(redis_or_none):
    """On a simulated clock. Asking more often or for more gains nothing; a light key is never refused."""
    settings = exact_settings(redis=redis_or_none, rate="off", total_rate="20/s")
    store, served, refused = Store(settings), Counter(), Counter()
    script = SCRIPT.replace("redis.call('TIME')", "{ARGV[#ARGV], '0'}")
    asks = {"often": [5] * 4, "seldom": [8], "large": [60], "light": [2]}
    accounts = {name: account_of(name) for name in asks}
    for name in asks:
        await store.add(name, name)
    for second in range(seconds := 100):
        sent = [(name, rows) for name in asks for rows in asks[name]]
        lines = [value for _, rows in sent for value in (f"{rows} 0 0 1 m ", "", "", "")]
        keys = [f"gmlaas:key:{accounts[name]}" for name, _ in sent]
        replies = await store._redis.eval(script, len(keys), *keys, _terms(settings), *lines, 10**9 + second)
        for (name, rows), (verdict, *_) in zip(sent, replies, strict=True):
            (served if verdict == "ok" else refused)[name] += rows
    assert 20 * seconds <= served.total() <= 20 * seconds + 300 and "light" not in refused
    assert all(served[name] == pytest.approx(6.5 * seconds, abs=70) for name in ("often", "seldom", "large"))
    await store.close()


async def test_more_keys_get_no_more_than_the_total(start):
    fleet = await start(total_rate="20/day")
    keys = [(await fleet.create())[0] for _ in range(8)]
    assert (await fleet.get(keys[0], "/v1/models/digits")).json()["limits"]["max_rows"] == 10
    asked = (fleet.ask(key, range(5), client=client) for key, client in zip(keys, cycle(fleet.clients)))
    replies = await asyncio.gather(*asked)
    assert Counter(reply.status_code for reply in replies) == {200: 4, 429: 4}
    assert max(int(reply.headers.get("retry-after", 0)) for reply in replies) == pytest.approx(21600, abs=600)


async def test_the_request_log_is_private_bounded_and_holds_answered_requests(start, tmp_path):
    fleet = await start(request_log=tmp_path / "log", request_log_share=1, request_log_bytes=2000)
    key, _ = await fleet.create()
    graph = {"x": [[0.1] * 64] * 2, "edge_index": [[0], [1]], "targets": [1]}
    for body, retry in [(graph, "a"), (graph, "a"), ({"nodes": [-1]}, ""), ({"nodes": [3]}, "")]:
        await fleet.ask(key, body, retry=retry)
    await fleet.services[-1]._log.close()
    assert [*map(json.loads, (tmp_path / "log/digits.jsonl").read_text().splitlines())] == [
        graph,
        {"nodes": [3]},
    ]
    for body in [graph] * 5 + [{"nodes": [*range(1000)]}]:
        await fleet.ask(key, body)
        await fleet.services[-1]._log.close()
    files = [path.stat() for path in (tmp_path / "log").glob("*.jsonl")]
    assert len(files) == 2 and all(file.st_size <= 1000 and file.st_mode & 0o077 == 0 for file in files)


async def test_an_embedded_file_of_format_2_opens_and_keeps_what_is_added(tmp_path):
    old, new = new_key(), new_key()
    account = account_of(old)

    async def session(work):
        with closing(StoreFile(tmp_path / "1.sqlite")) as file:
            (store := Store(exact_settings())).embedded.keep_in(file)
            await work(store)
            await store.close()

    async def write_as_format_2(store):
        await store._redis.hset("gmlaas:meta", mapping={"format": 2, "secret": "kept"})
        await store._redis.hset("gmlaas:keys", account[:12], account)
        fields = {"name": "old", "revoked": 0, "queries": 7, "requests": 1, "throttled": 0, "budget": 10}
        await store._redis.hset(
            f"gmlaas:key:{account}", mapping=fields | {"rate": 1000 / 86400, "burst": 1000}
        )

    async def use_and_rotate(store):
        assert await store.open() == b"kept"
        assert [(await store.charge(Charge(account, rows))).verdict for rows in (4, 3)] == ["budget", "ok"]
        await store.rotate(account[:12], new)

    async def check(store):
        (key,) = await store.reports()
        assert (key.status, key.limits.rate, key.queries, [*key.months.values()]) == (
            "spent",
            "1000/day",
            10,
            [3],
        )
        assert (await store.find(account_of(new))).opens_with(account_of(new))
        assert not (await store.find(account)).opens_with(account)

    for work in (write_as_format_2, use_and_rotate, check):
        await session(work)
