"""`gmlaas verify` on answers that `tiebreak` marked, with each sort of suspect."""

import asyncio
import json
import shutil
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from tests.deployments.gcn import tensor
from tests.deployments.upstream import logits_of, standing_in
from typer.testing import CliRunner

import gmlaas
from gmlaas.cli import app
from gmlaas.trials.hosting import local_transport
from gmlaas.verification import stored_items, trace
from gmlaas.verification.classes import ClassProbes
from gmlaas.verification.suspects import Client
from gmlaas_server.metering.store import account_of
from gmlaas_server.offline.seeds import seeded
from gmlaas_server.service import Service
from gmlaas_server.settings import exact_settings
from gmlaas_server.stores.file import StoreFile
from gmlaas_shared.backbones import Network, Spec
from gmlaas_shared.datasets import stored_dataset
from gmlaas_shared.errors import BudgetSpent
from gmlaas_shared.models.folder import save_model
from gmlaas_shared.query import Query

INPUTS = [tensor("x", "FP32", -1, 64), tensor("edge_index", "INT64", 2, -1)]
WIDE = {"max_loss": 0.1, "max_changed": 0.1}
THIEF = "<b>thief</b>"


@pytest.fixture(scope="module")
def theft(victim, tmp_path_factory):
    """A server's store, and a copy with renumbered classes. The thief asked by id, and with features."""
    folder = tmp_path_factory.mktemp("theft")
    shutil.copytree(victim, served := folder / "digits")
    gmlaas.defend(served, "tiebreak", settings=WIDE, seed=0, device="cpu")
    data, random = stored_dataset(victim), np.random.default_rng(0)
    nodes = Query(nodes=np.arange(len(data.x)))
    private = {
        name: Query(data.x[:600].numpy() + random.random((600, 64), "f4") / 100) for name in (THIEF, "bank")
    }

    service = Service(
        exact_settings(model=[served], defense=["tiebreak"], rate="off", secret="s", device="cpu")
    )
    (folder / "stores").mkdir()

    async def ask():
        await service.open()
        answers = {}
        for name, own in private.items():
            await service.store.add(name, name)
            answers[name] = (await service.predict(account_of(name), service.card("digits"), nodes))[0]
            await service.predict(account_of(name), service.card("digits"), own)
        await service.close()
        return answers

    with closing(StoreFile(folder / "stores/1.sqlite")) as file:
        service.store.embedded.keep_in(file)
        labels = (torch.tensor(asyncio.run(ask())[THIEF].labels) + 1) % 10
    with seeded(0):
        copy = Network(Spec(task="node", arch="sage", features=64, classes=10)).eval()
        optimizer = torch.optim.Adam(copy.parameters(), 0.03)
        for _ in range(100):
            optimizer.zero_grad()
            copy.loss(data.graph.logits(copy), labels).backward()
            optimizer.step()
    save_model(folder / "copy", copy, {})
    return SimpleNamespace(
        victim=served,
        folder=folder,
        copy=folder / "copy",
        private={name: {row.tobytes() for row in query.x} for name, query in private.items()},
        verify=lambda suspect, **options: gmlaas.verify(suspect, served, state_dir=folder, **options),
    )


def named(verdicts):
    return [verdict.name for verdict in verdicts if verdict.trained_on]


def test_a_folder_is_traced_to_its_key_and_the_victim_to_none(theft, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = ["verify", str(theft.copy), "--victim", str(theft.victim), "--state-dir", str(theft.folder)]
    thief, bank = json.loads(CliRunner().invoke(app, [*command, "--json"]).stdout)
    assert [(key["name"], key["trained_on"], key["copied"]) for key in (thief, bank)] == [
        (THIEF, True, True),
        ("bank", False, True),
    ]
    assert thief["probed"] == thief["kept"] and not list(tmp_path.iterdir())

    assert "through any keys: yes" in CliRunner().invoke(app, command).stdout
    (page,) = (path.read_text() for path in tmp_path.glob("evidence-*.html"))
    assert "&lt;b&gt;thief" in page and THIEF not in page and "bank" not in page
    assert "10 had another number" in page and "third party" in page

    innocent = theft.verify(theft.victim)
    assert not named(innocent) and not innocent[0].copied
    assert named(trace(theft.copy, theft.victim, stored_items(theft.victim, state_dir=theft.folder))) == [
        THIEF
    ]
    assert [verdict.probed for verdict in theft.verify(theft.copy, max_items=7)] == [7, 7]


def test_a_url_gets_features_only_of_the_keys_that_are_named(theft):
    logits, notices = logits_of(theft.copy), []
    with standing_in(lambda given: {"label": logits(given).argmax(1)}, INPUTS) as suspect:

        def leaked():
            sent = {row.tobytes() for given in suspect.received for row in given["x"]}
            return [name for name, own in theft.private.items() if own & sent]

        verdicts = theft.verify(suspect.url, model="m", notice=notices.append)
        assert named(verdicts) == [THIEF] and not leaked()
        assert verdicts[0].withheld == verdicts[0].kept - verdicts[0].probed > 0
        assert "items of the hosted graph" in notices[0] and "withheld" in notices[1]
        theft.verify(suspect.url, model="m", send_features_of=[THIEF], max_items=4, notice=notices.append)
        assert leaked() == [THIEF]


def test_a_suspect_never_gets_the_key_in_the_environment(theft, monkeypatch):
    monkeypatch.setenv("GMLAAS_API_KEY", "gml_owners")
    needs = {"authorization": "Bearer gml_owners"}
    with standing_in(lambda given: {}, INPUTS, needs=needs) as suspect, pytest.raises(gmlaas.GmlaasError):
        theft.verify(suspect.url, model="m")
    assert not suspect.received


def test_a_suspect_that_stops_answering_is_judged_on_what_it_said(theft):
    notices = []
    with local_transport(theft.victim, budget=130, rate="off", device="cpu") as transport:
        verdicts = theft.verify(Client(transport), notice=notices.append)
        assert 30 <= sum(verdict.probed for verdict in verdicts) <= 60 and "answered only 130" in notices[-1]
        with pytest.raises(BudgetSpent):
            theft.verify(Client(transport), notice=notices.append)


@pytest.mark.parametrize("neighbourhoods", [False, True])
def test_a_file_of_probes_is_answered_with_names_of_classes(theft, tmp_path, neighbourhoods):
    probes, answers = tmp_path / "probes.jsonl", tmp_path / "answers.jsonl"
    theft.verify(None, probes=probes, neighbourhoods=neighbourhoods, max_items=40)
    logits, lines = logits_of(theft.copy), []
    hosted = logits(stored_dataset(theft.victim).graph.query().arrays())
    for probe in map(json.loads, probes.read_text().splitlines()):
        assert probe.keys() == ({"id", "x", "edge_index"} if neighbourhoods else {"id", "nodes"})
        if neighbourhoods:
            scores = logits({"x": np.float32(probe["x"]), "edge_index": probe["edge_index"]})[0]
        else:
            scores = hosted[probe["nodes"][0]]
        lines.append(json.dumps({"id": probe["id"], "label": f"class {scores.argmax()}"}))
    answers.write_text("\n".join(reversed(lines)))
    assert named(theft.verify(answers)) == [THIEF]


@pytest.mark.parametrize(
    ("said", "matched"),
    [([1, 0, 2], [1, 0, 2, 3]), ([4, 1, 2], [4, 1, 2, 3]), ([3, 3, 3], [0, 1, 2, 3])],
    ids=["swapped", "a class of its own", "constant"],
)
def test_classes_keep_their_numbers_unless_the_probes_show_otherwise(said, matched):
    probes = ClassProbes([], np.eye(3, 4, dtype="f4"), multi_label=False)  # none of the last class
    assert probes.match(np.arange(3), np.eye(5, dtype="f4")[said]).tolist() == matched


def test_bad_input_is_named(theft, link_victim, tmp_path):
    (bad := tmp_path / "bad").write_text('{"id": "a", "label": 1}\n{"id": "b"}')
    (unrelated := tmp_path / "unrelated").write_text('{"id": "a", "label": 1}')
    for suspect, options, cause in [
        (bad, {}, "line 2"),
        (unrelated, {}, "answers none of the items"),
        (None, {}, "either a suspect"),
        (None, {"probes": bad}, "already exists"),
        (None, {"probes": tmp_path / "new", "send_features_of": ["nobody"]}, "no key with kept items"),
        (theft.copy, {"page": tmp_path / "absent/page.html"}, "there is no folder"),
        (link_victim, {}, "has task link"),
    ]:
        with pytest.raises(gmlaas.GmlaasError, match=cause):
            theft.verify(suspect, **options)


def test_coins_and_items_follow_a_key_through_rotation_in_front_of_a_gateway(victim, redis_url, tmp_path):
    logits, folder = logits_of(victim), tmp_path / "gateway"
    query = replace(stored_dataset(victim).graph.query(), targets=np.arange(1000))
    with standing_in(lambda given: {"scores": logits(given)}, INPUTS) as upstream:
        gmlaas.import_deployment(upstream.url, model="m", dataset=victim, out=folder)
        gmlaas.defend(folder, "tiebreak", settings=WIDE, device="cpu")
        service = Service(exact_settings(model=[folder], defense=["tiebreak"], redis=redis_url, rate="off"))

        async def ask(key):
            account = await service.authenticate(key)
            return (await service.predict(account, service.card("gateway"), query))[0].labels

        async def rotate():
            await service.open()
            key_id, first = (await service.store.add("gml_old")).id, await ask("gml_old")
            await service.store.rotate(key_id, "gml_new")
            second = await ask("gml_new")
            await service.close()
            return key_id, first, second

        key_id, first, second = asyncio.run(rotate())
        true = logits(replace(query, targets=None).arrays())[:1000]
        assert (first == second).all() and (first != true.argmax(1)).any()
        (verdict,) = gmlaas.verify(victim, folder, redis=redis_url, level=1e-4)
        assert verdict.id == key_id and verdict.probed > 10 and not verdict.trained_on
        # As a suspect, such a folder is somebody else's server.
        with pytest.raises(gmlaas.GmlaasError, match="--trust"):
            gmlaas.verify(folder, folder, redis=redis_url)
        with pytest.raises(gmlaas.GmlaasError, match="--send-features-of"):
            gmlaas.verify(folder, folder, redis=redis_url, trust=True)
