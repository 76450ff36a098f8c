"""`gmlaas attack --list` and `gmlaas defend --list`."""

import subprocess
import sys

import pytest
from typer.testing import CliRunner

from gmlaas.cli import app
from gmlaas_attacker.attacks import ATTACKS, build_attack
from gmlaas_server.defenses import DEFENSES, build_defense
from gmlaas_shared.errors import BadSetting

KINDS = [("attack", "--method", ATTACKS, build_attack), ("defend", "--defense", DEFENSES, build_defense)]


def output(*arguments):
    result = CliRunner().invoke(app, list(arguments), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return " ".join(result.stdout.split())


@pytest.mark.parametrize(("command", "flag", "names", "build"), KINDS)
def test_every_method_and_setting_is_listed(command, flag, names, build):
    listed = output(command, "--list")
    for name in names:
        method, alone = build(name, {}), output(command, "--list", flag, name)
        assert f"{name} (" in listed and method.summary in listed
        for setting, field in type(method).model_fields.items():
            assert f" {setting} = " in alone and " ".join((field.description or "").split()) in alone


def test_traits_and_defaults_are_shown():
    assert "mimic (knowledge: statistics; tasks: node, graph; outputs: classes" in output("attack", "--list")
    guard = output("defend", "--defense", "guard", "--list")
    assert "fitted first; judges keys; audit candidate)" in guard
    assert "action = block (one of block, throttle, log)" in guard and "across_keys = true" in guard


def test_a_plug_in_is_described():
    attack = output("attack", "--list", "--method", "tests.lab.plugins:Demanding")
    assert "has a setting with no default" in attack and "depth (required) How far to look." in attack
    defense = output("defend", "--list", "--defense", "tests.lab.plugins:ShutsOut")
    assert "after = 0 The rows that are answered." in defense
    with pytest.raises(BadSetting, match="unknown attack"):
        output("attack", "--list", "--method", "magic")


@pytest.mark.parametrize("command", ["attack", "defend"])
def test_without_the_flag_arguments_are_still_required(command):
    output(command, "--list")
    result = CliRunner().invoke(app, [command])
    assert result.exit_code == 2 and "Missing argument" in result.output


@pytest.mark.parametrize("command", ["attack", "defend", "audit"])
def test_help_loads_no_torch(command):
    arguments = [sys.executable, "-X", "importtime", "-m", "gmlaas", command, "--help"]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert "Usage" in done.stdout and "torch" not in done.stderr
