from pathlib import Path

import pytest

from gmlaas import GmlaasError
from gmlaas_server.settings import Rate, load_settings, parse_rate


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
