"""Whole audits, with real servers."""

import json
import multiprocessing
import shutil
import socket
import subprocess
import sys
import tempfile
import tomllib
from types import SimpleNamespace

import httpx
import numpy as np
import psutil
import pytest
from tests.auditing.helpers import only, read_page
from typer.testing import CliRunner

import gmlaas
from gmlaas.auditing.measuring.jobs import Jobs
from gmlaas.auditing.measuring.measurer import Measurer
from gmlaas.auditing.measuring.measures import describe
from gmlaas.auditing.page import read_report, render
from gmlaas.auditing.policies import Policy
from gmlaas.auditing.preparation import deployed
from gmlaas.auditing.shipping import copy_model, fits_to_renew
from gmlaas.cli import app
from gmlaas.progress import Display
from gmlaas_server.defense_parts.storage import read_fit, seed_warnings
from gmlaas_server.settings import exact_settings, load_settings
from gmlaas_shared.datasets import stored_dataset

SECRETS = ("hunter2", "gmladmin_private", "keyed-by-this", "prod.example")
QUICK = {"budget": 100, "keys": 2, "requests": 9, "runs": 1, "jobs": 1, "quiet": True}


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def audited(victim, tmp_path_factory):
    """An audit under a production file, whose Redis is a socket that must hear nothing."""
    home = tmp_path_factory.mktemp("owner")
    model = shutil.copytree(victim, home / "digits", ignore=shutil.ignore_patterns("defenses"))
    (home / "admin.key").write_text(SECRETS[1])
    with socket.create_server(("127.0.0.1", 0)) as redis, pytest.MonkeyPatch.context() as patch:
        port = redis.getsockname()[1]
        url = f"redis://:{SECRETS[0]}@127.0.0.1:{port}"
        (home / "live.toml").write_text(
            f'rate = "1/min"\nburst = 90\nredis = "{url}"\nworkers = 4\n'
            f'host = "{SECRETS[3]}"\nport = {port}\n'
            f'secret = "{SECRETS[2]}"\nadmin_key = "{SECRETS[1]}"\nadmin_key_file = "{home}/admin.key"\n'
            f'key_file = "{home}/client.key"\nstate_dir = "{home}/state"\n'
        )
        patch.setenv("GMLAAS_REDIS", url)
        only(patch, "mimic", "active")
        rows = stored_dataset(model).x[-30:].tolist()
        (home / "requests.jsonl").write_text("".join(json.dumps({"x": [row]}) + "\n" for row in rows))
        before, out = contents(home), tmp_path_factory.mktemp("audit")
        options = QUICK | {"budget": 300, "runs": 2, "max_fidelity": 0.7, "knowledge": "statistics"}
        files = {"config": home / "live.toml", "traffic": home / "requests.jsonl", "out": out}
        report = gmlaas.audit(model, candidates=["guard", "node-ids"], **files, **options)
        redis.setblocking(False)
        with pytest.raises(BlockingIOError):
            redis.accept()
    return SimpleNamespace(report=report, out=out, home=home, before=before)


def test_it_leaves_the_owners_files_alone_and_repeats_no_secret(audited):
    assert contents(audited.home) == audited.before and not multiprocessing.active_children()
    files = contents(audited.out)
    seed = json.loads((audited.out / "models/digits/defenses/guard/defense.json").read_text())["seed"]
    assert seed > 2**32 and (audited.out / "models").stat().st_mode & 0o077 == 0
    for name, blob in files.items():
        private = [*SECRETS, "gmladmin_", str(audited.home), *[str(seed)] * (name.parts[0] != "models")]
        assert not [text for text in private if text.encode() in blob], name


def test_it_finds_the_attacks_and_the_defense_that_stops_them(audited):
    report = audited.report
    given, chosen = report.given, report.chosen
    assert (report.gate, report.recommended) == ("exceeded", "guard + node ids off")
    assert chosen.levels["statistics"].score < 0.6 < 0.8 < given.levels["statistics"].score
    assert chosen.levels["real data"].score > 0.8  # with no id to ask by
    for trial in (trial for policy in report.policies for trial in policy.trials):
        assert not trial.error and trial.queries == trial.server_queries <= 300
        assert trial.queries or trial.flagged
    assert (given.benign["ids"].served, chosen.benign["ids"].served) == (9, 0)
    assert chosen.benign["subgraphs"].queries == 9  # it pays for no neighbours
    verdict = " ".join(json.loads((audited.out / "report.json").read_text())["verdict"])
    assert "Serve with policy.toml" in verdict and "some of your data still gets a copy" in verdict
    assert "assumed $1 per" in verdict and "Customers can no longer ask by id" in verdict
    assert not any(word in verdict for word in ("burst", "given policy", "hosted", "statistics"))
    assert all(name in read_page(audited.out) for name in ("AML.T0024.002", "ML05", "11.2.2", "Recommended"))


def test_every_kind_of_customer_is_served(audited):
    customers = {customer.name: customer for customer in audited.report.chosen.customers}
    assert {"only class 8", "drifted: a column zeroed", "new rows, each joined to its nearest"} <= {
        *customers
    }
    assert sum(count.items for count in customers["your traffic"].classes) == 30
    assert not any(customer.refused or customer.changed for customer in customers.values())


def test_deciding_attacks_are_repeated_stopped_early_and_reused(audited):
    given, guarded, *_ = audited.report.policies
    first, second = (trial for trial in given.trials if trial.name == "active")
    assert (first.seed, second.seed) == (0, 1) and first.curve != second.curve
    assert len(given.levels["real data"].balanced.runs) == 2
    assert first.checkpoints[-1].balanced >= 0.95 and first.queries < 300
    assert first in guarded.trials  # to the second
    assert not any(trial in guarded.trials for trial in given.trials if trial.name == "mimic")


def test_the_theft_is_weighed_against_as_many_true_labels(audited):
    forged, real = audited.report.worth
    assert forged.stolen.queries == audited.report.given.levels["statistics"].at(0.7).price.queries
    assert (forged.trained.queries, real.trained.queries) == (forged.stolen.queries, real.stolen.queries)
    assert 0.1 < real.trained.accuracy < forged.trained.accuracy


def test_waits_are_worked_out_from_the_given_rate_and_burst(audited):
    listing = audited.report.given.listing
    assert listing.answered == listing.correct == listing.price.queries == 1797
    assert listing.price.wait_seconds == pytest.approx((899 - 90) * 60)
    assert listing.price.one_key_wait_seconds == pytest.approx((1797 - 90) * 60)
    assert audited.report.chosen.listing is None
    assert "Under your rate limit: " in read_page(audited.out)


def test_the_recommended_policy_serves_as_written(audited, start_server):
    file = audited.out / "policy.toml"
    assert tomllib.loads(file.read_text()).items() >= {"defense": ["guard"], "burst": 90}.items()
    server = start_server("--config", file)
    assert "rate 1/min (burst 90)" in server.banner and "guard" in server.banner
    with server.client() as client:
        asked = [
            client.post("/v1/models/digits/predict", json=q) for q in ({"nodes": [0]}, {"x": [[0] * 64]})
        ]
    assert [reply.status_code for reply in asked] == [httpx.codes.UNPROCESSABLE_ENTITY, httpx.codes.OK]


def test_a_later_audit_of_that_policy_takes_its_fitted_defenses(audited, link_victim, tmp_path):
    settings = load_settings(audited.out / "policy.toml")
    assert deployed(audited.home / "digits", settings) == audited.out / "models/digits"
    other = shutil.copytree(link_victim, tmp_path / "digits")
    assert deployed(other, settings) == other


def test_a_stored_report_renders_again(audited, tmp_path):
    shutil.copy(audited.out / "report.json", tmp_path)
    render(tmp_path)
    assert read_report(tmp_path) == audited.report
    for name in ("report.html", "fidelity.svg"):
        assert (tmp_path / name).read_bytes() == (audited.out / name).read_bytes()


def test_a_crashed_attack_is_no_protection(link_victim, tmp_path, monkeypatch):
    only(monkeypatch, "forms-real")
    (config := tmp_path / "small.toml").write_text("budget = 15")
    flags = "--budget 100 --keys 2 --requests 20 --clients ids --candidates none --max-fidelity 0.99 --runs 1"
    places = ["--model", link_victim, "--config", config, "--out", tmp_path / "out"]
    arguments = ["audit", *map(str, places), *flags.split(), "--method", "tests.auditing.plugins:Crash"]
    result = CliRunner().invoke(app, arguments)
    assert result.exit_code == 4 and "undecided" in result.stdout, result.output
    assert "given policy: forms-real reached" in result.stderr
    report = read_report(tmp_path / "out")
    assert {trial.queries for trial in report.given.trials if not trial.error} == {2 * 15}
    assert report.given.benign["ids"].served == 15 and report.given.listing.price.queries == 1797 * 1796 // 2
    page = (tmp_path / "out/report.html").read_text()
    assert "RuntimeError: &lt;b&gt;boom" in page and "No such attack applies to this model" in page
    assert "is undecided" in page and "Recommended" not in page and "limits on size and budget refuse" in page
    assert tomllib.loads((tmp_path / "out/policy.toml").read_text())["model"] == [str(link_victim)]


def test_flagged_keys_end_their_attacks_and_cost_the_honest_client(victim, tmp_path, monkeypatch):
    only(monkeypatch, "mimic")
    (config := tmp_path / "p.toml").write_text('defense = ["tests.auditing.plugins:Suspicious"]')
    options = QUICK | {"candidates": [], "knowledge": "statistics"}
    report = gmlaas.audit(victim, config=config, out=tmp_path / "out", **options)
    ((trial), customer) = *report.given.trials, report.given.customers[0]
    assert trial.flagged and trial.queries < 100 and not trial.error
    assert (customer.flagged, customer.refused, customer.loss) == (True, 8, pytest.approx(8 / 9))
    assert report.given.objection == "it shuts out an honest customer (test items)"
    assert "settings need changing" in read_page(tmp_path / "out")


def test_a_copy_that_cannot_be_stopped_is_traced(victim, tmp_path, monkeypatch):
    only(monkeypatch, "boundary")
    options = QUICK | {"budget": 1500, "max_fidelity": 0.6, "max_loss": 0.5, "candidates": ["tiebreak"]}
    report = gmlaas.audit(victim, out=tmp_path, **options)
    assert [policy.levels["data-free"].traced for policy in report.policies] == [[], [True]]
    assert report.recommended == "tiebreak" and "copied, traced" in read_page(tmp_path)


def measurer_of(processes, model, audited, scratch):
    return Measurer(
        Jobs(processes, Display("", True)), model, describe(model), audited.report.options, scratch
    )


def test_only_private_fits_are_shipped(processes, victim, audited, tmp_path):
    model = shutil.copytree(victim, tmp_path / "digits", ignore=shutil.ignore_patterns("defenses"))
    gmlaas.defend(model, "grad2", settings={"steps": 1}, seed=0)
    given = Policy.given(exact_settings())
    chosen = given.with_defenses("grad2", {"grad2": {}})
    assert fits_to_renew(model, given, given, {"grad2"}) == {}
    renewed = fits_to_renew(model, chosen, chosen, {"grad2"})
    assert [*renewed] == ["grad2"] and fits_to_renew(model, given, chosen, ()) == renewed
    # The owner's own fit is in use already, so it is only pointed out.
    assert fits_to_renew(model, chosen, chosen, ()) == {}
    assert "guessable" in next(seed_warnings(model, ["grad2"]))
    shipped = copy_model(model, tmp_path / "shipped")
    measurer_of(processes, model, audited, tmp_path).ship(shipped, Policy(chosen.settings), renewed)
    assert read_fit(shipped, "grad2").settings["steps"] == 1 and not list(seed_warnings(shipped, ["grad2"]))
    assert fits_to_renew(shipped, given, chosen, ()) == {}


def test_a_graph_model_with_a_pool_and_a_budget_from_its_curves(graph_victim, tmp_path, monkeypatch):
    only(monkeypatch, "knockoff", "active")
    data = stored_dataset(graph_victim)
    arrays = {"x": data.x.flip(1), "edge_index": data.edge_index, "batch": data.batch, "y": data.y}
    np.savez(tmp_path / "other.npz", **arrays)
    limits = {"max_fidelity": 0.6, "knowledge": "real data", "candidates": ["budget"], "requests": 60}
    report = gmlaas.audit(graph_victim, out=tmp_path / "out", pool=tmp_path / "other.npz", **QUICK | limits)
    given, capped = report.policies
    each = capped.settings["budget"]
    assert 0 < 2 * each < given.levels["real data"].at(0.6).price.queries
    assert capped.objection == f"it refuses {60 - each} of an honest customer's 60 queries (test items)"
    assert report.chosen is given and given.listing is None and not capped.trials
    page = read_page(tmp_path / "out")
    assert "With another dataset" in page and "other.npz" in page and str(tmp_path) not in page
    assert "Recommended" not in page  # it is copied, though nothing better was found


def test_a_defense_that_cannot_be_fitted_is_not_tested(processes, victim, audited, tmp_path):
    model, given = shutil.copytree(victim, tmp_path / "models/digits"), Policy.given(exact_settings())
    candidate = given.with_defenses("mine", {"tests.auditing.plugins:Unfit": {"token": SECRETS[0]}})
    assert SECRETS[0] in candidate.toml() and SECRETS[0] not in str(candidate.shown)
    measurer = measurer_of(processes, model, audited, tmp_path)
    assert measurer.tuned([candidate]) == [] and "no layers" in measurer.gaps[0].why
    with pytest.raises(gmlaas.GmlaasError, match=r"cannot serve the given policy: .* no layers"):
        measurer.given(Policy(candidate.settings), [])


def test_a_model_too_small_for_guard_is_audited_with_a_warning(tmp_path, monkeypatch):
    random, ids = np.random.default_rng(0), np.arange(90)
    x, masks = random.normal(size=(90, 4)), {"train_mask": ids < 40, "test_mask": ids >= 60}
    np.savez(tmp_path / "g.npz", x=x, y=x[:, :3].argmax(1), edge_index=np.array([ids, ids[::-1]]), **masks)
    gmlaas.train(tmp_path / "g.npz", out=tmp_path / "small")
    only(monkeypatch, "forms-real")
    limits = {"candidates": ["guard", "node-ids"], "knowledge": "real data"}
    report = gmlaas.audit(tmp_path / "small", out=tmp_path / "out", **QUICK | limits)
    assert report.chosen is report.given and report.given.trials
    # Nothing said that no client asks by id.
    assert (
        report.policies[1].objection == "it refuses 9 of an honest customer's 9 queries (test items, by id)"
    )
    assert report.warnings[0] == (
        "guard cannot be fitted: the detector needs 100 real items outside the test set, not 60. "
        "The audit went on without it."
    )
    assert report.warnings[0] in (tmp_path / "out/report.html").read_text()


def test_an_interrupt_leaves_nothing_behind(victim, tmp_path, monkeypatch, wait_for):
    def interrupt(*arguments):
        wait_for(lambda: len(multiprocessing.active_children()) == 2)  # a server and its client
        raise KeyboardInterrupt

    monkeypatch.setattr(Display, "advance", interrupt)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(KeyboardInterrupt):
        gmlaas.audit(victim, out=tmp_path / "out", candidates=[], quiet=True)
    assert not multiprocessing.active_children() and not [*tmp_path.glob("gmlaas-*"), *tmp_path.glob("*out*")]


def test_children_end_with_a_killed_script_that_has_no_main_guard(tmp_path, wait_for):
    (tmp_path / "idle.py").write_text("import os, time\ndef idle(send): send(os.getpid()); time.sleep(600)")
    (tmp_path / "script.py").write_text(
        "from gmlaas.trials.processes import ProcessPool\nfrom idle import idle\n"
        "with ProcessPool().start(idle) as pid: input(f'{pid}\\n')"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, tmp_path / "script.py"], **pipes) as script:
        child = psutil.Process(int(script.stdout.readline()))
        script.kill()
    wait_for(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_fidelity": 80}, "did you mean 0.8"),
        ({"max_fidelity": 0.05}, "commonest answer has a balanced fidelity of"),
        ({"knowledge": "foreign-data"}, "name it with --pool"),
        ({"pool": "digits"}, "the model's own data"),
        ({"candidates": ["moat"]}, "candidates"),
        ({"methods": ["wu-2"]}, "does not attack node models"),
        ({"methods": ["nope"]}, "unknown attack"),
        ({"price": float("nan")}, "price"),
        ({"jobs": 0}, "jobs"),
        ({"device": "abacus"}, "cannot use device"),
        ({"traffic": "absent.jsonl"}, "cannot read the traffic"),
        ({"config": 'defense = ["moat"]'}, "unknown defense"),
        ({"config": "node_ids = false", "clients": "ids"}, "answers no ids"),
    ],
)
def test_bad_options_are_refused_before_any_work(victim, tmp_path, options, cause):
    (config := tmp_path / "policy.toml").write_text(options.get("config", ""))
    with pytest.raises(gmlaas.GmlaasError, match=cause):
        gmlaas.audit(victim, out=tmp_path / "out", **options | {"config": config})
    assert not (tmp_path / "out").exists()
