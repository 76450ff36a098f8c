"""The metering script, in real Redis and in the embedded store."""

import asyncio

import numpy as np
import pytest
import redis

from gmlaas_server.inference.predictor import Predictor
from gmlaas_server.metering.meter import Charge
from gmlaas_server.metering.store import Store, account_of, new_key
from gmlaas_server.service import Service
from gmlaas_server.settings import exact_settings
from gmlaas_shared import errors
from gmlaas_shared.query import Query


@pytest.fixture(params=["embedded", pytest.param("redis", marks=pytest.mark.redis)])
def open_service(request, victim):
    """Returns a service, a key, and a function that asks about node ids with that key."""
    url = request.getfixturevalue("redis_url") if request.param == "redis" else None

    async def open_with(**policy):
        service, key = Service(exact_settings(model=[victim], redis=url, **policy)), new_key()
        await service.open()
        await service.store.add(key, "test")

        async def ask(nodes, idempotency_key=None, key=key):
            account, query = await service.authenticate(key), Query(nodes=np.array(nodes))
            return (await service.predict(account, service.card("digits"), query, idempotency_key))[0]

        return service, key, ask

    return open_with


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.mark.anyio
async def test_a_budget_is_exact_and_refusals_are_free(open_service):
    service, key, ask = await open_service(budget=5)
    await ask([0, 1, 2])
    with pytest.raises(errors.BudgetSpent, match="2 of its budget of 5"):
        await ask([0, 1, 2])
    await ask([0, 1])
    usage = await service.usage(key)
    assert (usage.queries, usage.remaining, usage.requests) == (5, 0, 2)
    await service.store.reset(usage.id)
    assert len((await ask([0] * 5)).labels) == 5


@pytest.mark.anyio
async def test_node_ids_can_be_turned_off(open_service):
    service, key, ask = await open_service(node_ids=False)
    with pytest.raises(errors.Invalid, match="does not answer node ids"):
        await ask([0])
    assert (service.card("digits").hosted_nodes, (await service.usage(key)).queries) == (0, 0)


@pytest.mark.anyio
async def test_a_refused_request_gets_no_forward_pass(open_service, monkeypatch):
    service, key, _ = await open_service(budget=5)
    passes, logits = [], Predictor.logits
    monkeypatch.setattr(Predictor, "logits", lambda self, query: passes.append(1) or logits(self, query))

    async def ask(rows, retry=None):
        query = Query(np.full((rows, 64), 0.5, "f4"))
        return (await service.predict(account_of(key), service.card("digits"), query, retry))[0]

    assert (await ask(2, "a")).labels.tolist() == (await ask(2)).labels.tolist() and len(passes) == 2
    for _ in range(3):
        with pytest.raises(errors.BudgetSpent):
            await ask(2)
    assert len(passes) == 2
    await ask(2, "a")
    for _ in range(3):
        with pytest.raises(errors.Invalid):
            await ask(1, "a")
    await asyncio.sleep(0)
    assert len(passes) == 3


@pytest.mark.anyio
async def test_few_keys_are_remembered(open_service, monkeypatch):
    monkeypatch.setattr("gmlaas_server.metering.callers.MAX_REMEMBERED", 4)
    service, _, ask = await open_service()
    for _ in range(10):
        await service.store.add(key := new_key(), "one of many")
        await ask([0], key=key)
        with service.admit(account_of(key)) as slot:
            slot.grow(100)
    assert 0 < len(service._callers._known) <= 4
    assert service._requests._held == service._space._held == {}


@pytest.mark.anyio
async def test_waiting_as_told_is_enough(open_service):
    service, key, ask = await open_service(rate="20/s", burst=20)
    await ask([0] * 20)
    with pytest.raises(errors.Throttled) as refused:
        await ask([0] * 20)
    await asyncio.sleep(refused.value.retry_after + 0.01)
    await ask([0] * 20)
    with pytest.raises(errors.TooLarge):
        await ask([0] * 21)
    usage = await service.usage(key)
    assert (usage.queries, usage.throttled) == (40, 1)


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("policy", "rate", "burst"),
    [
        ({"burst": 20}, "50/s", 20),
        ({"burst": 20, "rate": "off"}, "50/s", 20),
        ({"burst": 900}, "1/min", 900),
        ({}, "50/s", 750),
        ({"burst": 20}, "off", None),
    ],
)
async def test_a_key_with_its_own_rate_keeps_the_servers_burst(open_service, policy, rate, burst):
    service, _, ask = await open_service(**policy)
    usage = await service.store.add(key := new_key(), "own rate", rate=rate)
    assert usage.burst == burst
    assert service.card("digits", await service.usage(key)).limits.burst == burst
    await ask([0] * (burst or 1000), key=key)
    if burst:
        with pytest.raises(errors.TooLarge, match=f"burst of {burst}$"):
            await ask([0] * (burst + 1), key=key)


@pytest.mark.anyio
async def test_a_retry_is_free_and_the_same_even_past_flipping_and_the_budget(open_service):
    service, key, ask = await open_service(budget=100, flip_after=50, flip_prob=1, output="probs")
    first, later = await ask(range(50), "a"), await ask(range(50), "b")
    assert (first.labels != later.labels).all()
    for answer, name in [(first, "a"), (later, "b")]:
        assert ((await ask(range(50), name)).probs == answer.probs).all()
    with pytest.raises(errors.Invalid, match="different request"):
        await ask(range(1, 51), "a")
    assert (await service.usage(key)).queries == 100

    await service.store.add(other := new_key(), "other")
    await ask(range(50), "a", other)
    assert (await service.usage(other)).queries == 50


@pytest.mark.anyio
@pytest.mark.parametrize("failure", [errors.Invalid, RuntimeError])
async def test_a_request_that_the_model_fails_on_costs_nothing(open_service, monkeypatch, failure):
    service, key, ask = await open_service(budget=5)
    await ask([0, 1], "answered")

    def fail(self, query):
        raise failure("not this one")

    with monkeypatch.context() as patched:
        patched.setattr(Predictor, "logits", fail)
        for nodes, retry in [([2, 3, 4], None), ([2, 3, 4], "new"), ([2, 3, 4], "new"), ([0, 1], "answered")]:
            with pytest.raises(failure):
                await ask(nodes, retry)
    usage = await service.usage(key)
    assert (usage.queries, usage.requests) == (2, 1)
    await ask([2, 3, 4], "new")  # its receipt went with the refund
    assert (await service.usage(key)).queries == 5


@pytest.mark.anyio
async def test_overlapping_attempts_are_paid_for_unless_all_fail(open_service):
    service, key, _ = await open_service()
    for name, failing, paid in [("a", [0, 1], 0), ("b", [1, 0], 0), ("c", [0], 3), ("d", [1], 6)]:
        charge = Charge(account_of(key), 3, f"{name} digest", model="digits")
        attempts = [await service.store.charge(charge) for _ in range(2)]
        for each in failing:
            await service.store.refund(charge, attempts[each])
        usage = await service.usage(key)
        assert (usage.queries, sum(usage.months.values())) == (paid, paid)


@pytest.mark.anyio
async def test_simultaneous_retries_are_charged_once(open_service):
    service, key, ask = await open_service()
    await asyncio.gather(*(ask([1, 2], "same") for _ in range(20)))
    assert (await service.usage(key)).queries == 2


@pytest.mark.anyio
async def test_revocation_is_immediate(open_service):
    service, key, ask = await open_service()
    await ask([0])
    await service.store.revoke((await service.usage(key)).id)
    with pytest.raises(errors.Unauthorized):
        await ask([0])


@pytest.mark.anyio
async def test_redis_holds_no_key_and_may_forget_the_script_or_go_away(redis_url, caplog):
    store, key, direct = Store(exact_settings(redis=redis_url)), new_key(), redis.from_url(redis_url)
    await store.open()
    await store.add(key, "test")
    for expected in (3, 6):
        direct.script_flush()
        assert (await store.charge(Charge(account_of(key), 3, f"{expected} digest"))).spent == expected
    direct.config_set("rdbcompression", "no")
    assert not any(key.encode() in name + direct.dump(name) for name in direct.scan_iter())
    assert direct.ttl(f"gmlaas:key:{account_of(key)}:receipts") > 0

    direct.hset("gmlaas:meta", "format", 4)
    with pytest.raises(errors.GmlaasError, match="newer gmlaas"):
        await store.open()
    direct.shutdown(nosave=True)
    with pytest.raises(errors.Unavailable):
        await store.charge(Charge(account_of(key), 1))
    assert "Redis failed" in caplog.text
