import asyncio
import time
from functools import partial

import numpy as np
import pytest

import gmlaas
from gmlaas_server.backends import Backend, open_backend
from gmlaas_server.metering.admission import TURN_SECONDS, Threads
from gmlaas_server.metering.store import account_of, new_key
from gmlaas_server.service import Service
from gmlaas_server.settings import exact_settings
from gmlaas_shared.backbones import Network, Spec
from gmlaas_shared.datasets import load_dataset
from gmlaas_shared.errors import Unavailable
from gmlaas_shared.graphs.tensors import inputs_of
from gmlaas_shared.models.folder import save_model
from gmlaas_shared.query import Query

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def random_query(task, nodes, random):
    x, edges = (
        random.random((nodes, 64), "f4"),
        random.integers(nodes // 2, size=(2, random.integers(2 * nodes))),
    )
    if task == "link":
        return Query(x, edges, pairs=random.integers(nodes, size=(2, 5)))
    return Query(x, edges, batch=(np.arange(nodes) >= nodes // 2).astype("i8") if task == "graph" else None)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("arch", ["gcn", "gat", "sage"])
@pytest.mark.parametrize("task", ["node", "link", "graph"])
def test_sharing_a_pass_changes_no_answer(tmp_path, task, arch, device):
    model, random = Network(Spec(task=task, arch=arch, features=64, classes=2)), np.random.default_rng(0)
    save_model(tmp_path / "m", model, {"dataset": "digits"}, load_dataset("digits").tensors())
    backend = open_backend(tmp_path / "m", exact_settings(device=device))
    backend.open(b"")
    queries = [random_query(task, nodes, random) for nodes in (2, 9, 300, 4, 300, 700, 12)]

    async def together():
        return await asyncio.gather(*(backend.logits(query, "", alone=False) for query in queries))

    for query, logits in zip(queries, asyncio.run(together()), strict=True):
        np.testing.assert_allclose(logits, model.eval()(**inputs_of(query)).detach(), atol=1e-4, rtol=1e-4)


def test_hosted_pairs_share_a_pass_beside_subgraphs(link_victim):
    backend, random = open_backend(link_victim, exact_settings(device="cpu")), np.random.default_rng(0)
    queries = [Query(pairs=random.integers(1000, size=(2, count))) for count in (1, 7, 3)]
    queries.insert(1, random_query("link", 9, random))

    async def answers(alone):
        return await asyncio.gather(*(backend.logits(each, "", alone=alone) for each in queries))

    for shared, own in zip(asyncio.run(answers(False)), asyncio.run(answers(True)), strict=True):
        np.testing.assert_allclose(shared, own, atol=1e-4, rtol=1e-4)


class AnswersOnly(Backend):
    """It runs no network. A node's class is its id, and node 9 makes it fail."""

    async def logits(self, query, key_id, *, alone):
        await asyncio.sleep(0)
        if 9 in query.nodes:
            raise Unavailable("no answer")
        return np.eye(self.card.classes, dtype="f4")[query.nodes]


def test_any_backends_logits_are_metered_and_defended(victim, monkeypatch):
    local = open_backend(victim, exact_settings(device="cpu"))
    backend = AnswersOnly(card := local.card)
    backend.predictor = local.predictor  # for the data, which defenses read
    monkeypatch.setattr("gmlaas_server.inference.hosted.open_backend", lambda *_: backend)

    async def story():
        defenses = ["randp", "top-k", "round"]
        service = Service(exact_settings(model=[victim], defense=defenses, flip_after=2, flip_prob=1))
        await service.open()
        await service.store.add(key := new_key(), "test")
        ask = partial(service.predict, account_of(key), service.card(card.name))
        answer, _ = await ask(Query(nodes=np.arange(4)))
        assert (answer.labels == np.arange(4)).tolist() == [True, True, False, False]
        with pytest.raises(Unavailable):
            await ask(Query(nodes=np.array([9])))
        assert (await service.usage(key)).queries == 4
        await service.store.close()

    asyncio.run(story())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("arch", ["gat", "sage"])
def test_other_backbones_train(tmp_path, arch, device):
    assert gmlaas.train(out=tmp_path / "m", arch=arch, epochs=60, device=device).notes["accuracy"] > 0.9


def test_a_seed_fixes_the_weights(tmp_path):
    sums = [
        gmlaas.train(out=tmp_path / str(i), seed=s, epochs=3, device="cpu").sha256
        for i, s in enumerate([1, 1, 2])
    ]
    assert sums[0] == sums[1] != sums[2]


def test_a_key_with_many_slow_jobs_takes_turns_with_another():
    threads, order = Threads(1), []

    def job(key):
        order.append(key)
        time.sleep(TURN_SECONDS)

    async def together():
        await asyncio.gather(*(threads.run(key, partial(job, key)) for key in "aaaab"))

    asyncio.run(together())
    assert sorted(order) == list("aaaab") and order[-1] == "a"
