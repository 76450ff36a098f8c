import re
import sys
from pathlib import Path

import pytest
from pydantic import Field

from gmlaas import GmlaasError
from gmlaas_server.defenses import DEFENSES, Defense, build_defense
from gmlaas_server.settings import Rate, Settings, load_settings, parse_rate


def test_flags_beat_variables_beat_the_file(tmp_path, monkeypatch):
    config = tmp_path / "policy.toml"
    config.write_bytes(b"\xef\xbb\xbfport = 1\r\nbudget = 1\r\nflip_after = 1\r\noutput = 'probs'\r\n")
    for name, value in {
        "PORT": "2",
        "BUDGET": "2",
        "OUTPUT": "",
        "MODEL": "a,b",
        "FLIP_AFTER": "off",
    }.items():
        monkeypatch.setenv(f"GMLAAS_{name}", value)
    settings = load_settings(config, port=3, budget=None)
    assert (settings.port, settings.budget, settings.output) == (3, 2, "probs")
    assert settings.model == [Path("a"), Path("b")] and settings.active_defenses() == {}
    assert load_settings(config, budget="off").budget is None


def test_a_flag_switches_off_what_lower_sources_set(monkeypatch):
    monkeypatch.setenv("GMLAAS_DEFENSE", "flip")
    monkeypatch.setenv("GMLAAS_ADMIN_KEY", "from-the-environment")
    assert load_settings(flip_prob=0.2).active_defenses() == {"flip": {"prob": 0.2}}
    assert load_settings(flip_prob=0.2, flip_after="off").active_defenses() == {}
    assert load_settings().admin_key and load_settings(admin_key_file="key").admin_key is None


@pytest.mark.parametrize(
    ("text", "rate"), [("1000/s", Rate(1000, 15000)), ("120/min", Rate(2, 120)), ("off", None)]
)
def test_rates(text, rate):
    assert parse_rate(text) == rate


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"rate": "0/s"}, "rate: expected off or a rate"),
        ({"budget": "-1"}, "budget"),
        ({"budgett": 5}, "budgett: unknown name"),
        ({"workers": 2}, "need --redis"),
        ({"flip_prob": 0.9}, "needs flip_after"),
        ({"flip_prob": 2}, "flip_prob"),
        ({"defenses": {"flip": {"after": 5}}}, "flip is not on"),
    ],
)
def test_a_bad_setting_is_named(flags, cause):
    with pytest.raises(GmlaasError, match=cause):
        load_settings(**flags)


@pytest.mark.parametrize("value", ["true", "false"])
def test_no_server_setting_takes_a_boolean_for_something_else(tmp_path, value):
    config = tmp_path / "policy.toml"
    for name, field in Settings.model_fields.items():
        config.write_text(f"{name} = {value}")
        if field.annotation is bool:
            assert getattr(load_settings(config), name) == (value == "true")
        else:
            with pytest.raises(GmlaasError, match=f"^bad server setting: .*{name}"):
                load_settings(config)


class Nested(Defense, frozen=True):
    sizes: tuple[int, ...] = ()
    weights: dict[str, float | None] = Field(default={}, alias="by-class")
    either: bool | int = 0


def test_no_defense_takes_a_boolean_for_a_number(monkeypatch):
    for name in DEFENSES:
        for setting, default in build_defense(name, {}):
            for value in (True, False):
                if isinstance(default, bool):
                    assert getattr(build_defense(name, {setting: value}), setting) is value
                elif default is not None:
                    with pytest.raises(GmlaasError, match=f"^bad setting for {name}: {setting}"):
                        build_defense(name, {setting: value})

    monkeypatch.setitem(sys.modules, "plugin", sys.modules[__name__])
    assert build_defense("plugin:Nested", {"sizes": [0, "1"], "either": True}).either is True
    with pytest.raises(GmlaasError, match=r"sizes\.1: expected a number.*by-class\.a: expected a number"):
        build_defense("plugin:Nested", {"sizes": [1, True], "by-class": {"a": False}})


def test_a_new_key_takes_no_boolean_for_its_budget(server):
    with pytest.raises(GmlaasError, match="budget: expected a number"):
        server.new_key(budget=False)


@pytest.mark.parametrize(
    ("variable", "hint"),
    [
        ("BUGDET", "did you mean GMLAAS_BUDGET"),
        ("REDIS_URL", "did you mean GMLAAS_REDIS"),
        ("REDIS_PORT", "did you mean GMLAAS_REDIS"),
        ("defence", "did you mean GMLAAS_DEFENSE"),
        ("MODEL_NAME", "did you mean GMLAAS_MODEL"),
        ("UPSTREAM_SECOND", "did you mean GMLAAS_UPSTREAM_SECONDS"),
        ("XYZ", "unset it"),
    ],
)
def test_an_unknown_variable_is_named_without_its_value(monkeypatch, variable, hint):
    monkeypatch.setenv(f"GMLAAS_{variable}", "")
    load_settings()
    monkeypatch.setenv(f"GMLAAS_{variable}", "a password")
    with pytest.raises(GmlaasError, match=rf"^unknown variable GMLAAS_{variable}; {hint}\??$"):
        load_settings()


def test_variables_of_the_docs_containers_and_service_links_are_accepted(monkeypatch):
    root = Path(__file__).parents[2]
    files = [*root.glob("[dD]ocker*"), *root.glob("docs/**/*.md"), *root.glob("lab/**/*.py")]
    used = {name for file in files for name in re.findall(r"GMLAAS_([A-Z_]+[A-Z])\b", file.read_text())}
    others = dict.fromkeys(used - {name.upper() for name in Settings.model_fields}, "anything")
    address = "tcp://10.0.0.1:80"
    link = {"SERVICE_HOST": "10.0.0.1", "SERVICE_PORT": "80", "SERVICE_PORT_HTTP": "80", "PORT": address}
    link |= {"PORT_80_TCP": address, "PORT_80_TCP_PROTO": "tcp", "NAME": "/web/gmlaas", "ENV_HOME": "/tmp"}
    for name, value in (others | link | {f"REDIS_{name}": value for name, value in link.items()}).items():
        monkeypatch.setenv(f"GMLAAS_{name}", value)
    assert "API_KEY" in others and load_settings().port == 8000
