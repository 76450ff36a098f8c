"""A user's files, half of whose nodes have no label, through every step."""

import re
import shutil
import tomllib
from pathlib import Path

import orjson
import polars as pl
import pytest
import torch
from typer.testing import CliRunner

import gmlaas
from gmlaas.cli import app
from gmlaas.trials.honest import honest_cost
from gmlaas.trials.hosting import Deployment
from gmlaas.trials.pools import pool_for
from gmlaas_attacker.attacks.active import Active
from gmlaas_shared.datasets import load_dataset, stored_dataset
from gmlaas_shared.datasets.files.options import Options

NAMES = ["one", "two", "zero"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The digits 0 to 2."""
    digits, folder = load_dataset("digits"), tmp_path_factory.mktemp("files")
    kept = (digits.y < 3).nonzero().flatten().tolist()
    nodes = pl.DataFrame(digits.x[kept].numpy()).with_columns(
        id=pl.Series([f"n{node}" for node in kept]),
        label=pl.Series([NAMES[digits.y[node] - 1] if node % 2 else None for node in kept]),
    )
    nodes.write_csv(folder / "nodes.csv")
    edges = digits.edge_index[:, (digits.y[digits.edge_index] < 3).all(0)]
    pl.DataFrame(
        {
            end: [f"n{node}" for node in nodes]
            for end, nodes in zip(("source", "target"), edges.tolist(), strict=True)
        }
    ).write_csv(folder / "edges.csv")
    return folder


@pytest.fixture(scope="module")
def model(folder, tmp_path_factory):
    gmlaas.train(folder, out=(out := tmp_path_factory.mktemp("models") / "mine"), epochs=30)
    return out


def test_the_model_folder_maps_answers_and_nodes_back_to_their_names(folder, model):
    names, data = orjson.loads((model / "names.json").read_bytes()), stored_dataset(model)
    with torch.no_grad():
        labels = gmlaas.load_model(model)(data.x, data.edge_index).argmax(1)
    answers = {node: names["classes"][label] for node, label in zip(names["ids"], labels, strict=True)}
    truth = pl.read_csv(folder / "nodes.csv").drop_nulls("label")
    assert (truth["id"].replace_strict(answers) == truth["label"]).mean() > 0.9
    assert (list(data.class_names), list(data.ids)) == (NAMES, names["ids"])


def test_unlabelled_nodes_are_never_scored_but_may_be_asked(folder, model, run_locally):
    data = stored_dataset(model)
    unlabelled = set((data.y < 0).nonzero().flatten().tolist())
    assert len(unlabelled) > 200 and unlabelled < set(pool_for(model, Active()).rows.tolist())
    _, score, _ = run_locally(model, "real-data", 200, {"epochs": 20}, folder)
    assert min(score.accuracy, score.victim_accuracy) > 0.9 and score.majority_rate < 0.45


@pytest.mark.parametrize(
    ("defense", "settings"),
    [("reprogram", {"steps": 5}), ("meco", {"steps": 5}), ("guard", {}), ("decoy", {})],
)
def test_defenses_fit_and_are_measured(processes, model, tmp_path, defense, settings):
    copy = shutil.copytree(model, tmp_path / "mine")
    gmlaas.defend(copy, defense, settings=settings, seed=0)
    assert honest_cost(processes, Deployment(copy, {"defense": [defense]}), requests=20).accuracy > 0.8


def test_files_without_labels_are_a_pool_but_no_training_set(folder, victim, tmp_path):
    pl.read_csv(folder / "nodes.csv").drop("label").write_csv(tmp_path / "nodes.csv")
    shutil.copy(folder / "edges.csv", tmp_path)
    # These files hold some of the victim's own nodes, and the pool keeps those outside its test set.
    own = stored_dataset(victim)
    in_test = (torch.cdist(load_dataset(folder).x, own.x[own.test], p=1) == 0).any(1)
    assert len(pool_for(victim, Active(), str(tmp_path)).rows) == (~in_test).sum() > 100
    with pytest.raises(gmlaas.GmlaasError, match="has no labels"):
        gmlaas.train(tmp_path, out=tmp_path / "model")


def test_the_manuals_example_works(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/reference/data.md").read_text("utf-8")
    monkeypatch.chdir(tmp_path)
    Path("shop").mkdir()
    for name, text in re.findall(r"`(\S+)`:\n\n```csv\n(.*?)```", page, re.DOTALL):
        Path(name).write_text(text)
    command, options, code = (
        re.search(rf"```{kind}\n(.*?)```", page, re.DOTALL)[1] for kind in ("sh", "toml", "python")
    )
    result = CliRunner().invoke(app, command.split()[1:], catch_exceptions=False)
    assert "5 nodes, 6 directed edges, 2 features, 2 classes, 1 unlabelled" in result.output
    exec(code, {})
    Options.model_validate(tomllib.loads(options))
