"""Evidence and records in the metering script, with a defense that finds odd ids suspect."""

import asyncio
import sys

import numpy as np
import pytest
import redis

from gmlaas_server.defenses import Defense
from gmlaas_server.evidence import Evidence, Shelf, Watch, pack
from gmlaas_server.inference.identity import model_identity
from gmlaas_server.metering.store import account_of, new_key
from gmlaas_server.service import Service
from gmlaas_server.settings import exact_settings
from gmlaas_shared import errors
from gmlaas_shared.backbones import Network
from gmlaas_shared.models.folder import read_info, read_tensors, save_model
from gmlaas_shared.protocol.suspicion import Action
from gmlaas_shared.query import Query

pytestmark = pytest.mark.anyio
ODD, EVEN = list(range(1, 1700, 2)), list(range(0, 1700, 2))
NAME = "odd_ids:Odd"


class Odd(Defense, frozen=True):
    """Four odd ids flag a new key. Every label is 9 for a flagged key, else the number of its records."""

    action: Action = "decoy"

    def check(self, query):
        if 1796 in query.nodes:
            raise errors.Invalid("not that one")

    def watch(self):
        return Watch(0.01, self.action, 0.001, ("even ids", "odd ids"))

    def evidence(self, queries, secret):
        distinct = (np.unique(query.nodes) for query in queries)
        return [Evidence(pack(ids.astype("u8") << 16, ids % 2 * 2.5 - 0.25, ids % 2)) for ids in distinct]

    def shelf(self):
        return Shelf(5 * 12, recalled=True)

    def records(self, query, context):
        return [node.tobytes() for node in query.nodes]

    def filter(self, query, logits, context):
        return np.eye(10, dtype="f4")[[9 if context.flagged else len(context.records)] * query.rows]


class Client:
    def __init__(self, service, key):
        self.service, self.key, self.id = service, key, account_of(key)[:12]

    async def ask(self, nodes, retry=None, model="digits"):
        query = Query(nodes=np.array(nodes))
        answer, _ = await self.service.predict(account_of(self.key), self.service.card(model), query, retry)
        return answer.labels[0]

    async def standing(self):
        return next((each for each in await self.service.store.suspicions() if each.key_id == self.id), None)


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(params=["embedded", pytest.param("redis", marks=pytest.mark.redis)])
def url(request):
    return request.getfixturevalue("redis_url") if request.param == "redis" else None


@pytest.fixture
def connect(victim, monkeypatch):
    monkeypatch.setitem(sys.modules, "odd_ids", sys.modules[__name__])

    async def open_with(url=None, action="decoy", key=None, **policy):
        policy = {"model": [victim], "defense": [NAME], "defenses": {NAME: {"action": action}}, **policy}
        service = Service(exact_settings(redis=url, **policy))
        await service.open()
        if key is None:
            await service.store.add(key := new_key(), "test")
        return Client(service, key)

    return open_with


async def test_evidence_adds_up_is_explained_and_can_be_cleared(connect, url):
    client = await connect(url)
    assert [await client.ask([node]) for node in ODD[:3]] == [1, 2, 3]
    before = await client.standing()
    assert 0.5 < before.level < 1 and not before.flagged
    assert await client.ask([ODD[3]]) == await client.ask([0]) == 9
    after = await client.standing()
    assert (after.flagged, after.level, after.items, after.model) == (True, 1, 4, "digits")
    assert after.why == "4 of the last 4 new items were unlike real ones: 4 with odd ids"
    assert (await client.service.store.clear(client.id)).queries == 5
    assert await client.standing() is None and await client.ask([ODD[0]]) == 1
    assert (await client.standing()).items == 1


async def test_repeats_count_once_and_a_long_clean_past_buys_little(connect, url):
    client = await connect(url)
    for _ in range(10):
        await client.ask(ODD[:3])
    assert not (await client.standing()).flagged
    await client.ask(EVEN[:500])
    answers = [await client.ask([node, *EVEN[:100]]) for node in ODD[3:9]]
    assert answers == [5] * 5 + [9] and (await client.standing()).why.startswith("6 of the last 9 ")


async def test_a_retry_keeps_its_verdict_and_records_and_refusals_add_nothing(connect, url, victim):
    client = await connect(url, budget=8)
    assert await client.ask([0, 1], "first") == 2
    for nodes, refusal in [(ODD[:7], errors.BudgetSpent), ([*ODD[:5], 1796], errors.Invalid)]:
        with pytest.raises(refusal):
            await client.ask(nodes)
    assert (await client.standing()).items == 2
    assert await client.ask(ODD[:6], "second") == 9
    assert await client.ask([0, 1], "first") == 2
    kept = await client.service.store.records(client.id, model_identity(victim).digest, NAME)
    assert np.frombuffer(b"".join(kept), "i8").tolist() == [0, 1, 3, 5, 7]  # all that fit
    await client.service.store.clear(client.id)
    assert await client.ask(ODD[:6], "second") == 9 and await client.standing() is None


@pytest.mark.parametrize(("action", "refusal"), [("block", errors.Flagged), ("throttle", errors.Throttled)])
async def test_the_request_that_flags_a_key_is_itself_refused(connect, url, action, refusal):
    client = await connect(url, action, rate="off")
    for nodes in (ODD, [0]):
        with pytest.raises(refusal) as caught:
            await client.ask(nodes[:100])
    assert action == "block" or 900 < caught.value.retry_after <= 1000
    assert (await client.service.usage(client.key)).queries == 0
    await client.service.store.clear(client.id)
    assert await client.ask([0]) == 1


@pytest.mark.parametrize("action", ["decoy", "log"])
async def test_a_flagged_key_is_shown_what_any_key_is(connect, action):
    shown = []
    for nodes in (ODD, EVEN):
        client, query = (
            await connect(action=action, rate="100/day", budget=15),
            Query(nodes=np.array(nodes[:10])),
        )
        service, account = client.service, account_of(client.key)
        _, receipt = await service.predict(account, service.card("digits"), query)
        with pytest.raises(errors.BudgetSpent) as caught:
            await client.ask(nodes[:10])
        usage = await service.usage(client.key)
        assert (await client.standing()).flagged == (nodes is ODD)
        refusal = str(caught.value), caught.value.headers
        shown.append(
            (receipt.headers(), refusal, usage.model_dump(exclude={"id"}), service.card("digits", usage))
        )
    assert shown[0] == shown[1]


async def test_a_throttled_key_is_served_at_the_slow_rate(connect, redis_url, victim):
    client, direct = await connect(redis_url, "throttle"), redis.from_url(redis_url)
    with pytest.raises(errors.Throttled):
        await client.ask(ODD[:4])
    name, scope = f"gmlaas:key:{account_of(client.key)}:standing", model_identity(victim).digest
    standing = direct.hget(name, scope).decode().split()
    standing[1] = str(float(standing[1]) - 2500)  # seconds, which pay for two queries
    direct.hset(name, scope, " ".join(standing))
    await client.ask([0, 2])
    with pytest.raises(errors.Throttled):
        await client.ask([0])


async def test_replicas_share_evidence_and_models_do_not(connect, redis_url, victim, tmp_path):
    untrained = Network(read_info(victim).spec)
    save_model(tmp_path / "other", untrained, {"dataset": "digits"}, read_tensors(victim, "data"))
    first = await connect(redis_url, model=[victim, tmp_path / "other"])
    second = await connect(redis_url, key=first.key)
    await asyncio.gather(*(client.ask([node]) for node in EVEN[:50] for client in (first, second)))
    assert (await first.standing()).items == 50
    await asyncio.gather(first.ask(ODD[:3]), second.ask(ODD[3:6]))
    assert await first.ask([0]) == await second.ask([0]) == 9
    assert await first.ask([0], model="other") == 1
