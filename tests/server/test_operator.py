"""Suspicion as the operator sees it: the admin routes, `gmlaas keys` and the metrics."""

import re
import socket
import threading

import httpx
import pytest
import uvicorn
from typer.testing import CliRunner

import gmlaas
from gmlaas.cli import app
from gmlaas_server.http.app import create_app
from gmlaas_server.service import Service
from gmlaas_server.settings import exact_settings

ADMIN_KEY = "the-admin-key"
WHY = "with <b>odd</b> ids"


@pytest.fixture
def url(victim, monkeypatch, wait_for):
    """A server in a thread, which starts in a fraction of a process's time."""
    monkeypatch.setenv("GMLAAS_ADMIN_KEY", ADMIN_KEY)
    policy = {"defense": ["tests.server.plugins:Odd", "prada"], "flip_after": 3, "flip_prob": 1}
    service = Service(exact_settings(model=[victim], device="cpu", **policy))
    server = uvicorn.Server(uvicorn.Config(create_app(service, ADMIN_KEY), log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        wait_for(lambda: server.started)
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        server.should_exit = True
        thread.join()


def call(url, key, method="GET", **options):
    return httpx.request(method, url, headers={"Authorization": f"Bearer {key}"}, verify=False, **options)


def ask(url, key, nodes):
    return call(f"{url}/v1/models/digits/predict", key, "POST", json={"nodes": list(nodes)}).status_code


def test_a_flag_is_explained_counted_and_cleared_for_the_operator_alone(url):
    def keys(*arguments):
        return CliRunner().invoke(app, ["keys", *arguments, "--url", url], catch_exceptions=False).stdout

    def flagged():
        return float(call(f"{url}/metrics", ADMIN_KEY).text.split('gmlaas_flagged_keys{model="digits"}')[1])

    thief, honest = (keys("create", "--name", name).strip() for name in ("thief", "honest"))
    ask(url, honest, [0, 2])
    assert flagged() == 0
    ask(url, thief, [1, 3, 5, 7])
    assert (
        flagged() == 1 and keys("list").count(WHY) == 1 and "100% flagged" in " ".join(keys("list").split())
    )
    assert "not flagged after 2 distinct items" in keys("show", "honest")

    usage = call(f"{url}/v1/usage", thief).json()
    assert "suspicions" not in usage
    assert call(f"{url}/admin/keys/{usage['id']}/clear", thief, "POST").status_code == 401
    assert call(f"{url}/admin/keys/absent/clear", ADMIN_KEY, "POST").status_code == 404
    assert keys("clear", "thief") == f"cleared {usage['id']}\n"
    assert flagged() == 0 and "flagged" not in keys("list")

    ask(url, thief, [1, 3, 5, 7])
    assert flagged() == 1 and "revoked" in keys("revoke", "thief") and flagged() == 0


def test_altered_answers_are_counted_for_the_operator_alone(url):
    def counted():
        return float(re.search(r'altered_answers_total{model="digits"} (.+)', metrics())[1])

    def metrics():
        return call(f"{url}/metrics", ADMIN_KEY).text

    with gmlaas.Keys(url) as keys:
        key, before = keys.create("customer"), counted()
        reply = call(f"{url}/v1/models/digits/predict", key, "POST", json={"nodes": [0, 2, 4, 6, 8]})
        assert keys.show("customer").altered == counted() - before == 2
        assert re.search(r"customer +5 +2 ", CliRunner().invoke(app, ["keys", "list", "--url", url]).stdout)
        for seen in (reply, call(f"{url}/v1/usage", key), call(f"{url}/v1/models", key)):
            assert "alter" not in f"{seen.headers}{seen.text}"
        keys.reset("customer")
        assert keys.show("customer").altered == 0


def test_the_command_line_changes_rotates_and_explains_a_key(url):
    def keys(*arguments):
        return CliRunner().invoke(app, ["keys", *arguments, "--url", url])

    old = keys("create", "--name", "acme", "--budget", "2/month", "--model", "digits").stdout.strip()
    assert (ask(url, old, [0, 2]), ask(url, old, [0])) == (200, 429)
    keys("update", "acme", "--name", long_name := "acme " * 12 + "Ltd")
    assert long_name in keys("list", "--status", "spent").stdout  # on one line, in a pipe
    keys("update", long_name, "--name", "acme")
    shown = keys(
        "update", "acme", "--budget", "9/month", "--rate", "1000/day", "--expires", "2999-01-31"
    ).stdout
    for text in (
        "9/month",
        "1000/day",
        "active",
        "2999-01-31 00:00:00 UTC",
        "budget-spent 1",
        "remaining   7",
    ):
        assert text in shown
    new = keys("rotate", "acme").stdout.strip()
    assert (ask(url, old, [0]), ask(url, new, [0])) == (401, 200)
    shown = keys("update", "acme", "--rate", "default", "--all-models", "--trusted").stdout
    assert all(text in shown for text in ("9/month", "1000/s", "trusted", "models      all"))
    assert keys("update", "acme").exit_code == 2 and "erased" in keys("erase", "acme").stdout
