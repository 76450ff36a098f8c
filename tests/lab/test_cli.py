import json
import shutil
import subprocess
import sys

import pytest
import torch

import gmlaas
from gmlaas_shared.datasets import stored_dataset


def assert_one_line(result, cause):
    assert result.returncode == 1 and result.stdout == ""
    assert result.stderr.count("\n") == 1 and result.stderr.startswith("error: ") and cause in result.stderr


def test_attack_then_evaluate(cli, server, victim, tmp_path):
    options = "--model", "digits", "--method", "trident", "--set", "lr=0.01", "--budget", 1200, "--out", "run"
    attacked = cli("attack", server.url, *options, GMLAAS_API_KEY=server.new_key())
    assert "finished: 1200 queries (server counted 1200), 100 requests" in attacked.stdout
    assert "/1200 queries" in attacked.stderr

    result = json.loads(cli("evaluate", "run", "--victim", victim, "--json").stdout)
    data = stored_dataset(victim)
    copied, original = (
        gmlaas.load_model(path)(data.x, data.edge_index).argmax(1)[data.test]
        for path in (tmp_path / "run/surrogate", victim)
    )
    truth = data.y[data.test]
    assert result["fidelity"] == pytest.approx((copied == original).double().mean())
    assert result["accuracy"] == pytest.approx((copied == truth).double().mean())
    assert result["majority_rate"] == pytest.approx(torch.bincount(truth).max() / len(truth))
    assert result["queries"] == 1200 and 996 in [score["queries"] for score in result["checkpoints"]]


def test_keys(cli, server):
    def keys(*arguments):
        admin_key = server.admin_key_file.read_text()
        # Wide, since other tests' keys on this server may leave no room for a name.
        return cli("keys", *arguments, "--url", server.url, GMLAAS_ADMIN_KEY=admin_key, COLUMNS=200)

    with server.client(keys("create", "--name", "[b]:cat:", "--budget", 2).stdout.strip()) as client:

        def ask():
            return client.post("/v1/models/digits/predict", json={"nodes": [0, 1]}).status_code

        assert [ask(), ask()] == [200, 429]
        assert "[b]:cat:" in keys("list").stdout
        keys("reset", "[b]:cat:")
        assert ask() == 200
        keys("revoke", client.get("/v1/usage").json()["id"])
        assert ask() == 401
    assert_one_line(keys("revoke", "nobody"), "no key has that id or name")
    assert_one_line(cli("keys", "list", "--url", server.url), "GMLAAS_ADMIN_KEY")


def test_mistakes_get_one_line_and_overwrite_nothing(cli, server, tmp_path, free_port):
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken/mine").write_text("keep")
    key, dead = server.new_key(), f"127.0.0.1:{free_port()}"

    def attack(url=server.url, key=key, out="run", model="digits"):
        return cli("attack", url, "--budget", 10, "--out", out, "--model", model, GMLAAS_API_KEY=key)

    assert_one_line(attack(key="gml_wrong"), "unknown or revoked")
    assert_one_line(attack(key=""), "set GMLAAS_API_KEY")
    assert_one_line(attack(key="two words"), "does not hold a key")
    assert_one_line(attack(url=f"http://{dead}"), "cannot reach")
    assert_one_line(attack(url=dead), "http://")
    assert_one_line(attack(model="absent"), "digits, links")
    assert_one_line(attack(out="taken"), "taken already exists")
    assert_one_line(cli("train", "--dataset", "Corra", "--out", "new"), "no dataset 'Corra'")
    assert_one_line(cli("serve", "--rate", "fast"), "such as 1000/s")
    assert [str(path.relative_to(tmp_path)) for path in sorted(tmp_path.rglob("*"))] == [
        "taken",
        "taken/mine",
    ]


def test_functions_refuse_what_the_commands_refuse(victim, link_victim, run_locally, tmp_path, free_port):
    run = run_locally(victim, "random-graph", 12)[2]
    quiet = {"model": [victim], "port": 0, "state_dir": tmp_path}
    for call, cause in [
        (lambda: gmlaas.train(out=victim), "already exists"),
        (lambda: gmlaas.demo(out=victim), "already exists"),
        (lambda: gmlaas.train(out=tmp_path / "m", device="cuda:99"), "cannot use device"),
        (lambda: gmlaas.train(victim, out=tmp_path / "m", task="graph"), "not the graph task"),
        (lambda: gmlaas.evaluate(victim, victim), "not a run folder"),
        (lambda: gmlaas.evaluate(run, link_victim), "task node"),
        (lambda: gmlaas.evaluate(run, run / "surrogate"), "holds no data"),
        (
            lambda: gmlaas.serve(**quiet | {"model": [victim, tmp_path / "digits"]}),
            "two models are named digits",
        ),
        (lambda: gmlaas.serve(**quiet, redis=f"redis://127.0.0.1:{free_port()}"), "cannot use Redis"),
    ]:
        with pytest.raises(gmlaas.GmlaasError, match=cause):
            call()


@pytest.mark.parametrize("arguments", [["--help"], ["attack", "--help"], ["keys", "list"]])
def test_help_and_keys_do_not_import_torch(server, arguments):
    command = [sys.executable, "-X", "importtime", "-m", "gmlaas", *arguments]
    result = subprocess.run(
        command, cwd=server.folder, env={"GMLAAS_URL": server.url}, capture_output=True, text=True
    )
    assert result.returncode == 0 and "typer" in result.stderr and "torch" not in result.stderr


def test_scoring_against_another_folder_is_pointed_out(run_locally, victim, tmp_path, caplog):
    run = run_locally(victim, "random-graph", 12)[2]
    assert not caplog.text
    gmlaas.evaluate(run, shutil.copytree(victim, tmp_path / "other"))
    assert "attacked digits, not other" in caplog.text
