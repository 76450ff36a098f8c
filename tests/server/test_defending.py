"""Fitted defenses: their folders, every task, and what each of those that replace the model is for."""

import asyncio
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.special import softmax
from scipy.stats import spearmanr
from typer.testing import CliRunner

import gmlaas
from gmlaas import GmlaasError
from gmlaas.cli import app
from gmlaas.trials.hosting import local_transport
from gmlaas_server.defense_parts.outliers import draw_outliers
from gmlaas_server.defense_parts.storage import read_fit
from gmlaas_server.inference.hosted import HostedModel
from gmlaas_server.offline.seeds import GUESSABLE, seeded
from gmlaas_server.settings import exact_settings
from gmlaas_shared.datasets import load_dataset, stored_dataset
from gmlaas_shared.datasets.foreign import fit_features
from gmlaas_shared.datasets.traffic import RealTraffic
from gmlaas_shared.query import Query

FITTED = ["reprogram", "reprogram-published", "misinformation", "meco", "grad2"]


@pytest.fixture(scope="module")
def fitted(victim, link_victim, graph_victim, tmp_path_factory):
    """A copy of a task's victim with a defense in it. All but `reprogram` are trained well only for nodes."""
    victims = {"node": victim, "link": link_victim, "graph": graph_victim}
    root = tmp_path_factory.mktemp("defended")

    def get(task, name):
        if not (folder := root / task).exists():
            shutil.copytree(victims[task], folder)
        if name in FITTED and not (folder / "defenses" / name).exists():
            steps = 100 if task == "node" or name == "reprogram" else 2
            gmlaas.defend(folder, name, settings={"steps": steps}, seed=0, device="cpu")
        return folder

    return get


def answers(folder, defenses, queries, secret=b"s", alone=True, device="cpu"):
    model = HostedModel(folder, exact_settings(device=device, defense=[*defenses], defenses=defenses))
    model.open(secret)

    async def ask():
        return await asyncio.gather(*(model.backend.logits(q, "", alone=alone) for q in queries))

    return [softmax(logits, axis=1) for logits in asyncio.run(ask())]


def real(folder, count=150):
    data = stored_dataset(folder)
    rows = np.random.default_rng(0).permutation(data.test.numpy())[:count]
    traffic = RealTraffic(data, 2)
    return [traffic.whole(row) for row in rows], data.y.numpy()[rows]


def noise(folder):
    torch.manual_seed(1)
    return [draw_outliers(stored_dataset(folder), None).query() for _ in range(8)]


def firsts(each):
    return np.array([probs[0] for probs in each])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("task", ["node", "link", "graph"])
@pytest.mark.parametrize("name", [*FITTED, "randp", "p-poison"])
def test_an_answer_depends_on_its_own_query_alone(fitted, task, name, device):
    folder = fitted(task, name)
    queries = real(folder, 4)[0]
    queries += [
        Query(**q.arrays() | {"x": scale * q.x}) for q, scale in zip(queries, [-1, 0, 1e6], strict=False)
    ]
    if task != "graph":
        queries.append(RealTraffic(stored_dataset(folder), 2).by_id(np.arange(5)))
    apart, shared = (
        answers(folder, {name: {}}, queries, alone=alone, device=device) for alone in (True, False)
    )
    for query, first, second in zip(queries, apart, shared, strict=True):
        assert len(first) == query.rows and np.isfinite(first).all()
        np.testing.assert_allclose(first, second, atol=1e-3)


@pytest.mark.parametrize("task", ["node", "link", "graph"])
def test_reprogram_leaves_real_queries_alone_and_tells_nothing_about_others(fitted, task):
    folder = fitted(task, "reprogram")
    plain, served = (firsts(answers(folder, on, real(folder)[0])) for on in ({}, {"reprogram": {}}))
    assert (plain == served).all(1).mean() > 0.97
    plain, served = (np.concatenate(answers(folder, on, noise(folder))) for on in ({}, {"reprogram": {}}))
    correlations = [np.corrcoef(a, b)[0, 1] for a, b in zip(plain.T, served.T, strict=True) if a.std() > 0.1]
    assert np.mean(np.abs(correlations)) < 0.15 and len(set(served.argmax(1))) > 1


def test_the_published_objective_drives_outliers_from_the_victims_answers(fitted):
    folder, on = fitted("node", "reprogram-published"), {"reprogram-published": {}}
    queries, truth = real(folder)
    assert (firsts(answers(folder, on, queries)).argmax(1) == truth).mean() > 0.9
    plain, served = (np.concatenate(answers(folder, each, noise(folder))) for each in ({}, on))
    assert (plain.argmax(1) == served.argmax(1)).mean() < 0.4


def test_misinformation_is_wrong_exactly_where_the_model_is_unsure(fitted):
    folder = fitted("node", "misinformation")
    queries, truth = real(folder)
    accuracy = {
        share: (
            firsts(answers(folder, {"misinformation": {"false_alarms": share}}, queries)).argmax(1) == truth
        ).mean()
        for share in (0, 0.5, 1)
    }
    assert accuracy[0] > 0.9 and 0.3 < accuracy[0.5] < 0.7 and accuracy[1] < 0.1
    plain, served = (
        np.concatenate(answers(folder, on, noise(folder))) for on in ({}, {"misinformation": {}})
    )
    assert (plain.argmax(1) == served.argmax(1)).mean() < 0.3


def test_meco_is_random_by_secret_and_more_so_away_from_real_data(fitted):
    folder, on = fitted("node", "meco"), {"meco": {}}
    (queries, truth), others = real(folder), noise(folder)
    one, two = (firsts(answers(folder, on, queries, secret)).argmax(1) for secret in (b"a", b"b"))
    assert (one == truth).mean() > 0.9
    first, again, second = (
        np.concatenate(answers(folder, on, others, secret)) for secret in (b"a", b"a", b"b")
    )
    assert (first == again).all()
    assert (first.argmax(1) != second.argmax(1)).mean() > (one != two).mean() + 0.1


def test_only_the_last_layers_take_noise(victim, tmp_path):
    folder = shutil.copytree(victim, tmp_path / "m")
    gmlaas.defend(
        folder,
        "reprogram-published",
        settings={"layers": 1, "steps": 2, "structure": False, "learned": False},
        seed=0,
    )
    model = HostedModel(folder, exact_settings(device="cpu", defense=["reprogram-published"]))
    tap = model.defenses["reprogram-published"].replacement()._model.tap(Query(), lambda: torch.ones(1, 4))
    assert (tap(0, torch.ones(1, 64)) == 1).all() and (tap(1, torch.ones(1, 10)) != 1).any()


def test_a_fitted_folder_is_checked_and_the_victim_stays_untouched(fitted, victim, link_victim, tmp_path):
    fitted("node", "meco")
    folder = shutil.copytree(fitted("node", "reprogram"), tmp_path / "digits")
    assert all(file.read_bytes() == (folder / file.name).read_bytes() for file in victim.iterdir())

    def serve(model=folder, defense=("reprogram",), **settings):
        with local_transport(model, defense=defense, defenses={defense[0]: settings}):
            pass

    serve(false_alarms=0.1, steps="100")
    other = shutil.copytree(link_victim, tmp_path / "other")
    shutil.copytree(folder / "defenses", other / "defenses")
    for call, cause in [
        (lambda: serve(victim), "run `gmlaas defend .* --defense reprogram` first"),
        (lambda: serve(other), "fitted to other weights"),
        (lambda: serve(steps=7), "fitted with steps 100"),
        (lambda: serve(defense=["reprogram", "meco"]), "only one of them"),
        (lambda: gmlaas.defend(folder, "reprogram"), "--replace"),
        (lambda: gmlaas.defend(folder, "flip"), "needs no fitting"),
        (lambda: gmlaas.defend(folder, "reprogram", pool="digits", replace=True), "takes no --pool"),
        (lambda: gmlaas.defend(folder, "reprogram", settings={"layers": 3}, replace=True), "only 2"),
        (lambda: gmlaas.defend(fitted("graph", ""), "grad2", pool="digits", replace=True), "victim's own"),
    ]:
        with pytest.raises(GmlaasError, match=cause):
            call()
    serve()  # a failed fit lost nothing

    manifest, state = (folder / "defenses/reprogram" / name for name in ("defense.json", "state.safetensors"))
    state.write_bytes(state.read_bytes()[:-1])
    with pytest.raises(GmlaasError, match="corrupt defense folder"):
        serve()
    manifest.write_text(json.dumps({"format": 99}))
    with pytest.raises(GmlaasError, match="newer gmlaas"):
        serve()


def test_a_fit_has_a_private_seed_unless_it_is_given_one(victim, tmp_path):
    folder = shutil.copytree(victim, tmp_path / "m", ignore=shutil.ignore_patterns("defenses"))
    printed = CliRunner().invoke(app, ["defend", str(folder), "--defense", "decoy"]).output
    first, second = read_fit(folder, "decoy"), gmlaas.defend(folder, "decoy", replace=True)
    assert min(first.seed, second.seed) >= GUESSABLE and first.sha256 != second.sha256
    assert "Fitted" in printed and str(first.seed) not in printed + repr(first) + str(first)
    assert {file.stat().st_mode & 0o777 for file in (folder / "defenses/decoy").iterdir()} == {0o600}
    assert gmlaas.defend(folder, "decoy", seed=first.seed, replace=True) == first


def test_every_bit_of_a_seed_counts_and_none_outlasts_the_fit():
    def draws(seed):
        with seeded(seed):
            return tuple(torch.rand(4).tolist())

    before = torch.get_rng_state()
    assert len({draws(7), draws(7 + 2**32), draws(7 + 2**62)}) == 3
    assert draws(7 + 2**62) == draws(7 + 2**62) and torch.equal(torch.get_rng_state(), before)
    assert draws(7) == tuple(torch.rand(4, generator=torch.Generator().manual_seed(7)).tolist())


def test_a_graph_defense_learns_from_a_pool_of_other_classes(tmp_path):
    gmlaas.train("digits:0,1,2", task="graph", out=tmp_path / "m", epochs=3)
    info = gmlaas.defend(tmp_path / "m", "grad2", pool="digits:7,8", settings={"steps": 2}, seed=0)
    generated = gmlaas.defend(tmp_path / "m", "grad2", settings={"steps": 2}, seed=0, replace=True)
    assert info.pool == "digits:7,8" and info.sha256 != generated.sha256
    with pytest.raises(GmlaasError, match="victim's own"):
        gmlaas.defend(tmp_path / "m", "meco", pool="digits")


@pytest.mark.parametrize("task", ["node", "link"])
def test_real_rows_around_a_probe_do_not_switch_reprogram_off(fitted, task):
    folder = fitted(task, "reprogram")
    probes = np.random.default_rng(0).random((20, 64), "f4")
    x = np.vstack([probes, np.tile(stored_dataset(folder).x[0], (300, 1))])
    edges = np.stack([np.arange(320), np.full(320, 319)])
    query = Query(x, edges, pairs=np.arange(20).reshape(2, -1) if task == "link" else None)
    plain, served = (answers(folder, on, [query])[0][:10] for on in ({}, {"reprogram": {}}))
    assert (np.abs(plain - served).sum(1) > 1e-3).mean() > 0.8


@pytest.mark.real_data
def test_reprogram_tells_nothing_about_a_dataset_that_it_never_saw(tmp_path):
    gmlaas.train("MUTAG", out=(folder := tmp_path / "m"), epochs=15)
    gmlaas.defend(folder, "reprogram", pool="PTC_MR", settings={"steps": 80}, seed=0)
    graphs = load_dataset("ENZYMES").graph.take(torch.arange(300))
    query = replace(graphs, x=fit_features(graphs.x, 7)).query()
    plain, served = (answers(folder, on, [query])[0][:, 0] for on in ({}, {"reprogram": {}}))
    assert abs(spearmanr(plain, served).statistic) < 0.2
