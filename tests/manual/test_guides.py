"""The guides' commands, from a wheel. The one on deployments is followed beside its servers."""

import json
import re
import tomllib

import pytest
from tests.environments import CHECKOUT
from tests.manual.reading import QUICK_AUDIT, follow

pytestmark = pytest.mark.install


def fidelity(printed):
    return float(re.search(r"([\d.]+)% fidelity", printed["evaluate"])[1])


def test_no_guide_is_left_out():
    tests = "".join(file.read_text() for file in (CHECKOUT / "tests").rglob("test_*.py"))
    assert {guide.name for guide in (CHECKOUT / "docs/guides").iterdir()} == {
        *re.findall(r"docs/guides/([\w-]+\.md)", tests)
    }


def test_audit_your_model(installed, tmp_path):
    edits = {
        r"(?m)^gmlaas audit": f"gmlaas audit {QUICK_AUDIT}",
        "--out audit": "--out audit --candidates guard,labels",
    }

    printed = follow("docs/guides/audit-your-model.md", tmp_path, installed, edits)

    assert float(re.search(r"test accuracy ([\d.]+)%", printed["import"])[1]) > 85
    policy = tomllib.loads((tmp_path / "audit/policy.toml").read_text())
    assert (policy["rate"], policy["defense"]) == ("600/min", ["guard"])
    for folder in ("audit", "check"):
        report = json.loads((tmp_path / folder / "report.json").read_text())
        assert not any(trial["error"] for policy in report["policies"] for trial in policy["trials"])


def test_write_an_attack(installed, tmp_path):
    printed = follow(
        "docs/guides/write-an-attack.md", tmp_path, installed, {"8000": installed["GMLAAS_PORT"]}
    )
    assert "2000 queries (server counted 2000)" in printed["attack"]
    assert fidelity(printed) > 85


def test_write_a_defense(installed, tmp_path):
    printed = follow(
        "docs/guides/write-a-defense.md", tmp_path, installed, {"8000": installed["GMLAAS_PORT"]}
    )
    assert fidelity(printed) < 70  # the README's test holds the same attack to 85 without it
