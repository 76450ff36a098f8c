"""Servers on one Redis that were set up differently."""

import re

import gmlaas


def differences(server):
    found = re.search(r"^warning: .* differed in (.+?)\. ", server.log, re.MULTILINE)
    return found and set(found[1].split(", "))


def test_each_applies_its_own_defaults_to_the_shared_count(launch, victim, store):
    strict, twin, lax = (launch("--model", victim, "--redis", store.url, "--budget", n) for n in (5, 5, 8))
    assert [differences(server) for server in (strict, twin, lax)] == [None, None, {"budget"}]

    def answered(key):
        return [sum(server.client(key).ask([0]).is_success for _ in range(10)) for server in (strict, lax)]

    assert answered(strict.new_key()) == [5, 3]
    assert answered(strict.new_key(budget=6)) == [6, 0]


def test_another_model_defense_secret_or_admin_key_is_named(launch, victim, store, tmp_path):
    gmlaas.train(out=(other := tmp_path / "digits"), epochs=1, device="cpu")
    given = {"GMLAAS_REDIS": store.url, "GMLAAS_MODEL": victim, "GMLAAS_FLIP_AFTER": 0}
    first = launch(**given)
    changes = {
        "secret": {"GMLAAS_SECRET": "another"},
        "models": {"GMLAAS_MODEL": other},
        "defenses": {"GMLAAS_FLIP_PROB": 1},
        "admin_key": {"GMLAAS_ADMIN_KEY": "another"},
    }
    client, labels = first.client(), []
    for name, change in changes.items():
        server = launch(**(given := given | change))
        assert differences(server) == {name} and "another" not in server.log
        labels.append(server.client(client.key).ask(range(100), "one request").json())
    # It is paid for once, but the answers differ, and an attacker could compare them.
    assert client.ask(range(100), "one request").json() not in labels and client.spent() == 100
