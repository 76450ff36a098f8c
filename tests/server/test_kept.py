"""The items that tracing defenses keep: what they hold, and their bound, expiry and erasure."""

import asyncio
from contextlib import aclosing
from dataclasses import replace

import numpy as np
import pytest
import redis

from gmlaas_server.metering.items import MAX_BYTES, Item, record_of
from gmlaas_server.metering.kept import Additions, KeptItems, Sample
from gmlaas_server.metering.store import Store
from gmlaas_server.settings import exact_settings
from gmlaas_shared.errors import BadFolder
from gmlaas_shared.query import Query

pytestmark = pytest.mark.anyio
RANDOM = np.random.default_rng(0)


@pytest.fixture(params=["embedded", pytest.param("redis", marks=pytest.mark.redis)])
async def keeping(request):
    url = request.getfixturevalue("redis_url") if request.param == "redis" else None
    async with aclosing(OpenStore(exact_settings(redis=url))) as store:
        await store.open()
        store.key_id = (await store.add("gml_key")).id
        yield store


class OpenStore(Store):
    async def aclose(self):
        await self.close()

    async def keep(self, ids, note=b"", limit=80_000, seconds=100, hosted=False):
        """As another replica would, which remembers nothing."""
        query = Query(nodes=np.zeros(1, int)) if hosted else Query(np.ones((1, 500), "f4"))
        records = {own: record_of(query, 0, 1, b"%d%b" % (own, note), 0) for own in ids}
        kept = KeptItems(self._redis)
        kept.add(Sample.of(self.key_id, "scope", "mine:Own", hosted, limit, seconds), Additions(records))
        await kept.flush()

    async def notes(self):
        found = await self.kept.read(self.key_id, "scope")
        return {item.note for item in found.get("mine:Own", [])}


@pytest.mark.parametrize("density", [0.02, 1])
def test_an_item_holds_its_neighbourhood_exactly_with_every_edge_field(density):
    x = (RANDOM.random((30, 100)) * (RANDOM.random((30, 100)) < density)).astype("f4")
    fields = {
        "edge_attr": RANDOM.random((60, 3), "f4"),
        "edge_weight": RANDOM.random(60, "f4"),
        "edge_type": RANDOM.integers(4, size=60),
    }
    query = Query(x, RANDOM.integers(30, size=(2, 60)), targets=np.array([4, 9]), **fields)
    item = Item.from_record(record := record_of(query, 1, 3, b"note", 5.0))
    expected = replace(query.neighbourhood(1, 3), targets=None)
    assert (item.note, item.kept_at, item.query.digest()) == (b"note", 5.0, expected.digest())
    assert (item.query.x[0] == x[9]).all() and item.query.edge_count > 0
    with pytest.raises(BadFolder, match="newer gmlaas"):
        Item.from_record(b"\x02" + record[1:])


def test_an_item_of_a_huge_graph_is_bounded():
    x, edges = (
        1 + np.arange(1000, dtype="f4")[:, None].repeat(64, 1),
        RANDOM.integers(1000, size=(2, 200_000)),
    )
    for query, row in [(Query(x, edges), 999), (Query(x, edges, batch=np.zeros(1000, int)), 0)]:
        record = record_of(query, row, 3, b"", 0)
        assert MAX_BYTES / 2 < len(record) < MAX_BYTES + 20
        assert Item.from_record(record).query.x[0, 0] == row + 1


async def test_a_full_sample_holds_the_lowest_ids_and_junk_cannot_displace_hosted_items(keeping):
    await keeping.keep([1000], hosted=True)
    for part in np.array_split(RANDOM.permutation(100), 5):
        await keeping.keep(part.tolist())
    notes = await keeping.notes() - {b"1000"}
    assert notes == {b"%d" % own for own in range(len(notes))} and 25 < len(notes) < 35
    assert b"1000" in await keeping.notes()


async def test_an_item_is_taken_only_the_first_time_even_after_it_has_gone(keeping):
    """Later, the key has seen its coin, and may be asking again because of that."""
    await keeping.keep([1], seconds=0.001)
    await keeping.keep(range(2, 50))
    await asyncio.sleep(0.01)
    first = await keeping.notes()
    assert b"2" in first and not {b"1", b"49"} & first
    await keeping.keep([1, 2, 49], b"again", limit=10**9)
    assert await keeping.notes() == first
    await keeping.erase(keeping.key_id)
    await keeping.keep([0, 2], b"later")
    assert await keeping.notes() == {b"0later"}


@pytest.mark.parametrize("hosted_first", [False, True])
async def test_an_item_asked_by_id_and_with_features_counts_once(keeping, hosted_first):
    await keeping.keep([1], hosted=hosted_first)
    await keeping.keep([1, 2], b"later", hosted=not hosted_first)
    assert await keeping.notes() == {b"1", b"2later"}


async def test_erasing_frees_the_room_and_deletes_what_the_first_release_stored(redis_url):
    async with aclosing(OpenStore(exact_settings(redis=redis_url))) as store:
        store.key_id = (await store.add("gml_key")).id
        with redis.from_url(redis_url) as direct:
            account = direct.hget("gmlaas:keys", store.key_id).decode()
            direct.zadd(f"gmlaas:key:{account}:records:scope:dawn", {"AAAA": 4})
            await store.keep(range(100, 125))
            records = [name for name in direct.keys("gmlaas:kept:*") if direct.type(name) == b"string"]
            assert len(records) == 25 and all(0 < direct.ttl(name) <= 100 for name in records)
            await store.erase(store.key_id)
            assert not direct.exists(*records) and not await store.records(store.key_id, "scope", "dawn")
        await store.keep(range(200, 225))
        assert len(await store.notes()) == 25
