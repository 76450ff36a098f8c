"""Which requests to an imported model share a pass, and where each pass runs."""

import asyncio
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from tests.importing.test_isolation import doing

from gmlaas_server.backends import imported, open_backend
from gmlaas_server.inference import devices
from gmlaas_server.offline.importing.probes import sample
from gmlaas_server.settings import exact_settings
from gmlaas_shared.errors import BadSetting, Invalid
from gmlaas_shared.graphs.tensors import query_of
from gmlaas_shared.query import Query


def opened(folder, **settings):
    """The backend, and the nodes in each of its passes with whether it ran on the loop."""
    backend, passes = open_backend(Path(folder), exact_settings(device="cpu", **settings)), []
    backend.open(b"")
    logits = backend.predictor.logits

    def watched(query):
        passes.append((query.node_count, threading.current_thread() is threading.main_thread()))
        return logits(query)

    backend.predictor.logits = watched
    return backend, passes


def ask(backend, queries, keys, alone=False):
    async def together():
        calls = (backend.logits(query, key, alone=alone) for query, key in zip(queries, keys, strict=True))
        return await asyncio.gather(*calls, return_exceptions=True)

    return asyncio.run(together())


def graphs(backend, *sizes):
    return [query_of(**sample(backend.predictor.data, [size], seed=size)) for size in sizes]


@pytest.fixture
def all_quick(monkeypatch):
    monkeypatch.setattr(imported, "QUICK_SECONDS", 1e6)


@pytest.mark.parametrize("name", ["jumping", "Links", "Graph"])
@pytest.mark.parametrize(("across", "expected"), [(False, [4, 8]), (True, [12])])
def test_keys_share_a_pass_only_by_the_owners_choice(owned, all_quick, name, across, expected):
    backend, passes = opened(owned(name).folder, share_across_keys=across)
    queries = graphs(backend, 3, 4, 5)
    alone = [ask(backend, [query], "a", alone=True)[0] for query in queries]
    assert passes == [(3, False), (4, True), (5, True)]  # the first shows that it is quick
    for shared, own in zip(ask(backend, queries, "aba"), alone, strict=True):
        np.testing.assert_allclose(shared, own, atol=1e-4)
    assert sorted(nodes for nodes, _ in passes[3:]) == expected
    passes.clear()
    assert all(map(np.array_equal, ask(backend, queries, "aaa", alone=True), alone)) and len(passes) == 3


@pytest.mark.parametrize(
    "mixing", ["x = x - 0.001 * x.mean(0)", "x = x / 16 if x.max() > 20 else x", "x = x * (len(x) > 50 or 2)"]
)
def test_a_model_that_mixes_graphs_shares_no_pass(bring, all_quick, mixing):
    assert not bring(doing(mixing)).imported.keeps_apart
    backend, passes = opened("out", share_across_keys=True)
    ask(backend, graphs(backend, 3, 4, 5), "aaa")
    assert [nodes for nodes, _ in passes] == [3, 4, 5]


def test_only_the_request_that_fails_a_shared_pass_is_refused(bring, all_quick):
    assert bring(doing("x = x.pow(7).abs().log1p()")).imported.keeps_apart
    backend, _ = opened("out")
    first, bad, last = graphs(backend, 3, 4, 5)
    outcomes = ask(backend, [first, replace(bad, x=bad.x + 1e6), last], "aaa")
    assert [type(outcome) for outcome in outcomes] == [np.ndarray, Invalid, np.ndarray]


def test_a_slow_model_stays_off_the_loop(owned, monkeypatch):
    monkeypatch.setattr(imported, "QUICK_SECONDS", 0)
    backend, passes = opened(owned("jumping").folder)
    for query in graphs(backend, 3, 4, 5):
        ask(backend, [query], "a", alone=True)
    assert passes == [(3, False), (4, False), (5, False)]


def test_the_quick_size_follows_the_passes():
    size, query = imported.QuickSize(), Query(np.zeros((15, 1), "f4"))
    size.learn(query, imported.QUICK_SECONDS / 4, on_loop=False)
    size.learn(query, 1, on_loop=False)
    assert size.limit == 64
    size.learn(query, 1, on_loop=True)
    assert size.limit == 32


def test_a_small_request_does_not_wait_for_a_large_one_or_see_its_values(bring, all_quick):
    holding = "MEMO['x'] = self.x = x\nif len(x) == 600: self.pause()\nx = (MEMO['x'] + self.x) / 2"
    bring(doing(holding))
    backend, _ = opened("out")
    queries, started, release = graphs(backend, 600, 4), threading.Event(), threading.Event()
    backend.predictor.network.module.pause = lambda: None
    expected = [ask(backend, [query], "a")[0] for query in queries]
    backend.predictor.network.module.pause = lambda: (started.set(), release.wait(60))

    async def story():
        large = asyncio.create_task(backend.logits(queries[0], "a", alone=False))
        await asyncio.to_thread(started.wait, 60)
        small = await backend.logits(queries[1], "b", alone=False)
        assert not large.done()
        release.set()
        return await large, small

    assert all(map(np.array_equal, asyncio.run(story()), expected))


@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU works")
def test_auto_falls_back_from_a_gpu_that_torch_cannot_use(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(devices, "_best_device", devices._best_device.__wrapped__)
    assert devices.pick_device("auto") == devices.CPU
    assert "using the CPU, as torch cannot use device 'cuda'" in caplog.text
    with pytest.raises(BadSetting, match="cannot use device 'cuda'"):
        devices.pick_device("cuda")
