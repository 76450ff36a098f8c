"""The README's commands, from a wheel."""

import json
import re
import zipfile
from pathlib import Path

import pytest
from tests.environments import CHECKOUT, run
from tests.manual.reading import QUICK_AUDIT, follow

pytestmark = pytest.mark.install

# `make test` is what runs this, and test_containers.py replays the containers.
ELSEWHERE = ("make test", "docker compose")
QUICK_DEMO = "--budget 300 --runs 1 --out demo"


def check_demo(folder, printed):
    assert "majority class" in printed and "trident" in printed
    policies = json.loads((folder / "report.json").read_text())["policies"]
    assert [policy["name"] for policy in policies] == [
        "given policy",
        "guard",
        "flip after 6",
        "guard + tiebreak",
    ]
    plain, guard, flip, _ = policies
    assert guard["levels"]["data-free"]["fidelity"] < plain["levels"]["data-free"]["fidelity"] - 0.1
    assert guard["benign"]["subgraphs"]["loss"] == 0 and flip["benign"]["subgraphs"]["loss"] > 0.1


def test_its_commands_work_outside_the_checkout(installed, tmp_path):
    for package in ("gmlaas", "gmlaas_shared", "gmlaas_server", "gmlaas_attacker"):
        code = f"import {package}; print({package}.__file__)"
        origin = run(["python", "-c", code], cwd=tmp_path, env=installed)
        assert Path(origin.strip()).resolve().is_relative_to(tmp_path / ".venv")
    edits = {
        r"(?m)^make demo": f"make -f {CHECKOUT}/Makefile -o install demo DEMO_ARGS='{QUICK_DEMO}'",
        r"(?m)^gmlaas audit": f"gmlaas audit {QUICK_AUDIT} --candidates none",
        r"(?m)^gmlaas keys list": "gmlaas keys list --url http://127.0.0.1:8000",
        r"8000\b": installed["GMLAAS_PORT"],
    }

    printed = follow("README.md", tmp_path, installed, edits, ELSEWHERE)

    for folder in ("demo", "audit"):
        report = json.loads((tmp_path / folder / "report.json").read_text())
        trials = [trial for policy in report["policies"] for trial in policy["trials"]]
        assert not any(trial["error"] for trial in trials)
        assert all(trial["queries"] == trial["server_queries"] <= 300 for trial in trials)
        assert all(trial["queries"] or trial["flagged"] for trial in trials)
        assert max(trial["fidelity"] for trial in trials) > 0.5
        assert "<svg" in (tmp_path / folder / "report.html").read_text()
    check_demo(tmp_path / "demo", printed["DEMO_ARGS"])
    assert len(json.loads(printed["curl"])["labels"]) == 2
    plain, defended = (
        float(re.search(r"([\d.]+)% fidelity", printed[f"evaluate runs/{name}"])[1])
        for name in ("first", "defended")
    )
    assert plain > 85 and defended < 50
    assert "flagged" in printed["keys list"]


def test_the_wheel_holds_the_packages_as_committed(wheel):
    """So an install from the repository lacks nothing, and templates and scripts are in both."""
    shipped = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    listed = run(["git", "ls-files", "shared", "server", "attacker", "lab"], cwd=CHECKOUT)
    assert shipped == {path.partition("/")[2] for path in listed.splitlines()}
