"""What audits and experiments share."""

import shutil

import httpx
import psutil
import pytest
from typer.testing import CliRunner

import gmlaas
from gmlaas.auditing.measuring import suite
from gmlaas.cli import app
from gmlaas.trials.honest import honest_cost
from gmlaas.trials.hosting import Deployment, server_process
from gmlaas.trials.shortcuts import Enough
from gmlaas_attacker.runs.folder import read_run
from gmlaas_shared.errors import TooLarge


@pytest.mark.parametrize(
    ("policy", "method", "seed"),
    [
        ('flip_after = 20\nrate = "10/s"\nburst = 50', "random-graph", 3),
        ("budget = 35\nnode_ids = false\nmax_nodes = 100", "forms-real", 1),  # requests must be split again
        ('defense = ["guard"]', "mimic", 0),
    ],
    ids=["random answers", "an odd budget", "a fitted defense"],
)
def test_an_audit_and_an_experiment_score_the_same(victim, tmp_path, monkeypatch, policy, method, seed):
    monkeypatch.setattr(suite, "variants_in", lambda situation: [])  # only the named method, for time
    monkeypatch.setattr(Enough, "is_met", lambda enough, curve: False)  # an experiment never stops early
    model = shutil.copytree(victim, tmp_path / "digits", ignore=shutil.ignore_patterns("defenses"))
    (config := tmp_path / "policy.toml").write_text(policy)
    knowledge = suite.PlannedAttack(method, method).knowledge
    options = {"budget": 240, "keys": 2, "seed": seed, "requests": 3, "runs": 1, "jobs": 1, "quiet": True}
    report = gmlaas.audit(
        model,
        config=config,
        out=tmp_path / "audit",
        candidates=[],
        methods=[method],
        knowledge=knowledge,
        **options,
    )
    audited = report.given.trials[0]

    (study := tmp_path / "study.toml").write_text(
        f'[[grid]]\nvictim.folder = "{model}"\nattack = {{ method = "{method}", keys = 2 }}\n'
        f"budget = 240\nseed = {seed}\n[grid.policy]\n{policy}"
    )
    (record,) = gmlaas.experiment(study, out=tmp_path / "study")
    assert audited.curve == [(score.queries, score.fidelity) for score in record.result.checkpoints]
    assert 0 < audited.server_queries == record.result.server_queries
    assert (record.result.traffic.throttled_seconds > 0) == ("rate" in policy)  # only an experiment waits
    assert audited.flagged == (record.result.status == "flagged")


@pytest.mark.parametrize(("action", "refused"), [("block", 9), ("throttle", 0)])
def test_a_flagged_honest_client_loses_its_answers_and_never_waits(processes, victim, action, refused):
    name = "tests.auditing.plugins:Suspicious"
    policy = {"defense": [name], "defenses": {name: {"action": action}}, "node_ids": False}
    cost = honest_cost(processes, Deployment(victim, policy), requests=10)
    assert cost.refused == refused and cost.agreement == pytest.approx(1 - refused / 10)


def test_a_server_takes_only_the_given_settings_and_leaves_nothing(processes, victim, monkeypatch, capfd):
    monkeypatch.setenv("GMLAAS_BUDGET", "7")
    with server_process(processes, [victim], {"rate": "off"}) as server:
        usage = httpx.get(f"{server.url}/v1/usage", headers={"Authorization": f"Bearer {server.key}"})
        assert usage.json()["budget"] is None and server.key not in repr(server)
    assert not psutil.pid_exists(server.pid) and not server.state_dir.exists()
    assert not capfd.readouterr().out


def test_a_servers_workers_start_and_end_with_it(processes, victim, redis_url, wait_for):
    with server_process(processes, [victim], {"workers": 2, "redis": redis_url}) as server:
        with server.clients(1) as (client,):
            assert client.usage().queries == 0
        workers = psutil.Process(server.pid).children()
    assert len(workers) >= 2
    wait_for(lambda: all(not each.is_running() or each.status() == psutil.STATUS_ZOMBIE for each in workers))


def test_a_server_that_cannot_start_says_why(processes, tmp_path):
    with (
        pytest.raises(gmlaas.GmlaasError, match="absent"),
        server_process(processes, [tmp_path / "absent"], {}),
    ):
        pass


def test_the_command_resplits_only_when_asked(processes, victim, tmp_path):
    def attack(out, *flags):
        ring = ["--method", "tests.lab.plugins:Ring", "--set", f"folder={victim}", "--budget", "10"]
        arguments = ["attack", server.url, *ring, "--out", str(tmp_path / out), *flags]
        return CliRunner().invoke(app, arguments, env={"GMLAAS_API_KEY": server.key})

    with server_process(processes, [victim], {"rate": f"{10**9}/s", "burst": 7}) as server:
        assert isinstance(attack("plain").exception, TooLarge)
        assert "finished: 10 queries (server counted 10)" in attack("resplit", "--resplit").stdout
    assert read_run(tmp_path / "resplit").traffic.requests == 2
