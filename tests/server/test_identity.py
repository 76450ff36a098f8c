"""State in Redis follows the model, not its folder's name, and state of format 1 opens whole."""

import base64
import json
import shutil
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
import numpy as np
import pytest
import redis

import gmlaas
from gmlaas_server.inference.identity import model_identity
from gmlaas_server.metering.store import account_of, new_key
from gmlaas_server.service import Service
from gmlaas_server.settings import exact_settings
from gmlaas_shared import errors
from gmlaas_shared.backbones import Network, Spec
from gmlaas_shared.models.folder import read_tensors, save_model
from gmlaas_shared.query import Query

pytestmark = pytest.mark.anyio
FIXTURE = Path(__file__).with_name("format1")
TINY = FIXTURE / "tiny"
OLD = json.loads((FIXTURE / "store.json").read_text())
KEY, NODES, LABELS = (OLD["clients"]["flagged"][field] for field in ("key", "nodes", "labels"))


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def renamed(tmp_path):
    return shutil.copytree(TINY, tmp_path / "renamed")


@pytest.fixture
def swapped(tmp_path):
    """Other weights under the same name."""
    network = Network(Spec(task="node", arch="gcn", features=4, classes=3, hidden=4))
    save_model(tmp_path / "tiny", network, {"dataset": "tiny"}, read_tensors(TINY, "data"))
    return tmp_path / "tiny"


@pytest.fixture
def old_url(redis_url):
    with redis.from_url(redis_url) as direct:
        for name, dump in OLD["dumps"].items():
            direct.restore(name, 0, base64.b64decode(dump))
    return redis_url


class Client:
    def __init__(self, service, key):
        self.service, self.key = service, key

    async def ask(self, retry=None):
        card = self.service.card(next(iter(self.service.cards)))
        answer, _ = await self.service.predict(
            account_of(self.key), card, Query(nodes=np.array(NODES)), retry
        )
        await self.service.store.kept.flush()  # marks are written just after the answer
        return answer.labels.tolist()

    async def spent(self):
        return (await self.service.usage(self.key)).queries

    async def flagged_on(self):
        return [each.model for each in await self.service.store.suspicions() if each.flagged]


@asynccontextmanager
async def serving(url, *models, key=KEY):
    service = Service(exact_settings(model=models, redis=url, device="cpu", **OLD["policy"]))
    await service.open()
    yield Client(service, key)
    await service.store.close()


async def marks(url, victim):
    verdicts = await anyio.to_thread.run_sync(lambda: gmlaas.verify(victim, victim, redis=url))
    return {each.name: [each.marks, each.controls] for each in verdicts}


async def test_state_follows_a_rename_and_stays_behind_in_a_swap(redis_url, renamed, swapped):
    async with serving(redis_url, TINY, key=(key := new_key())) as client:
        await client.service.store.add(key, "thief")
        labels, stored = await client.ask("first"), await marks(redis_url, TINY)

    async with serving(redis_url, swapped, key=key) as client:
        assert await client.flagged_on() == []
        with pytest.raises(errors.Invalid, match="different request or model"):
            await client.ask("first")
    with pytest.raises(errors.GmlaasError, match="holds no marks of the model"):
        await marks(redis_url, swapped)

    async with serving(redis_url, renamed, key=key) as client:
        assert await client.flagged_on() == ["renamed"]
        assert await client.ask("first") == labels and await client.spent() == len(NODES)
    assert await marks(redis_url, renamed) == stored


def test_the_identity_covers_the_hosted_data_but_no_notes(tmp_path):
    network, data = gmlaas.load_model(TINY), read_tensors(TINY, "data")
    save_model(tmp_path / "notes", network, {"dataset": "another name"}, data)
    save_model(tmp_path / "data", network, {"dataset": "tiny"}, data | {"x": data["x"] + 1})
    own, notes, other = (
        model_identity(each).digest for each in (TINY, tmp_path / "notes", tmp_path / "data")
    )
    assert own == notes != other


@pytest.mark.parametrize("rename_first", [False, True])
async def test_format_1_opens_whole_and_then_follows_the_model(old_url, renamed, swapped, rename_first):
    direct, folders = redis.from_url(old_url), [renamed, TINY] if rename_first else [TINY, renamed]
    assert await marks(old_url, folders[0]) == OLD["marks_and_controls"]
    assert direct.hget("gmlaas:meta", "format") == b"1"  # `verify` only reads

    for turn, folder in enumerate(folders):
        async with serving(old_url, folder) as client:
            assert await client.flagged_on() == [folder.name]
            assert await client.ask("old") == LABELS and await client.spent() == (turn + 1) * len(NODES)
            assert await client.ask() == LABELS  # the same marks, so the same secret
        assert await marks(old_url, folder) == OLD["marks_and_controls"]
    assert direct.hget("gmlaas:meta", "format") == b"3"

    async with serving(old_url, swapped) as client:
        assert await client.flagged_on() == []
    with pytest.raises(errors.GmlaasError, match="holds no marks of the model"):
        await marks(old_url, swapped)


async def test_a_swap_during_the_upgrade_gives_nothing_away_and_loses_no_marks(old_url, swapped, renamed):
    async with serving(old_url, swapped) as client:
        with pytest.raises(errors.Invalid, match="different request or model"):
            await client.ask("old")
    assert await marks(old_url, renamed) == OLD["marks_and_controls"]


async def test_a_new_model_under_the_old_name_leaves_the_state_to_the_renamed_one(old_url, swapped, renamed):
    async with serving(old_url, swapped, renamed) as client:
        assert await client.flagged_on() == ["renamed"]


async def test_format_1_marks_of_another_shape_are_no_marks(old_url, link_victim, tmp_path):
    (other := tmp_path / "tiny").symlink_to(link_victim)
    with pytest.raises(errors.GmlaasError, match="holds no marks of the model"):
        await marks(old_url, other)
