"""The count of altered answers equals what a client could find by comparing with an undefended server."""

import asyncio
import shutil

import numpy as np
import pytest
import redis

import gmlaas
from gmlaas_server.metering.store import account_of, new_key
from gmlaas_server.service import Service
from gmlaas_server.settings import exact_settings
from gmlaas_shared.query import Query

pytestmark = pytest.mark.anyio
PLUGINS = "tests.server.plugins:"
ROWS = np.random.default_rng(0).random((700, 64), "f4")
# By id, two that share a pass, and one that needs a thread.
QUERIES = [Query(nodes=np.arange(100)), Query(ROWS[:40]), Query(ROWS[40:80]), Query(ROWS[80:])]


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
def fitted(victim, tmp_path_factory):
    folder = shutil.copytree(victim, tmp_path_factory.mktemp("altered") / "digits")
    gmlaas.defend(folder, "meco", settings={"steps": 2}, seed=0, device="cpu")
    return folder


class Client:
    @classmethod
    async def of(cls, model, key=None, **policy):
        self = cls()
        self.service = Service(exact_settings(model=[model], device="cpu", **policy))
        await self.service.open()
        self.key = key or new_key()
        if key is None:
            await self.service.store.add(self.key, "test")
        return self

    async def ask(self, query, retry=None):
        return (await self.service.predict(account_of(self.key), self.service.card("digits"), query, retry))[
            0
        ]

    async def altered(self):
        return (await self.service.store.reports())[0].altered


@pytest.mark.parametrize("output", ["labels", "probs"])
@pytest.mark.parametrize(
    ("defense", "visible_in"),
    [
        ("flip", "labels probs"),
        ("round", "probs"),
        ("meco", "labels probs"),
        (PLUGINS + "Replaces", "labels probs"),
        (PLUGINS + "Sharpens", "probs"),
        (PLUGINS + "Shifts", ""),
        ("validate", ""),
    ],
)
async def test_every_kind_of_defense_is_counted_exactly(fitted, defense, visible_in, output):
    plain, client = [await Client.of(fitted, output=output, defense=on) for on in ([], [defense])]
    expected = 0
    for query, served in zip(QUERIES, await asyncio.gather(*map(client.ask, QUERIES)), strict=True):
        true = await plain.ask(query)
        differs = true.labels != served.labels
        if output == "probs":
            differs |= np.abs(true.probs - served.probs).max(1) > 1e-4
        expected += differs.sum()
    assert await client.altered() == expected and (expected > 0) == (output in visible_in)
    assert await plain.altered() == 0


async def test_a_retry_counts_once_on_any_replica_even_if_the_first_answer_was_lost(victim, redis_url):
    policy = {"redis": redis_url, "flip_after": 0, "flip_prob": 1, "max_receipts": 2}
    one = await Client.of(victim, **policy)
    other = await Client.of(victim, one.key, **policy)
    await asyncio.gather(*(client.ask(QUERIES[0], "a") for client in (one, other) * 3))
    await other.altered()
    assert await one.altered() == 100

    dying = await Client.of(victim, one.key, **policy)
    dying.service.store.altered.add = lambda altered: None
    await dying.ask(QUERIES[1], "b")
    for retry, query in [("b", QUERIES[1]), ("b", QUERIES[1]), ("a", QUERIES[0])]:
        await one.ask(query, retry)
        assert await one.altered() == 140 == (await one.service.usage(one.key)).queries


async def test_a_count_that_redis_refuses_is_written_later(victim, redis_url):
    client = await Client.of(victim, redis=redis_url, flip_after=0, flip_prob=1)
    await client.ask(QUERIES[0])
    with redis.from_url(redis_url) as direct:
        direct.config_set("min-replicas-to-write", 1)
        assert await client.altered() == 0
        direct.config_set("min-replicas-to-write", 0)
    assert await client.altered() == 100
