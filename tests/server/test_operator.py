"""Suspicion as the operator sees it: the admin routes, `gmlaas keys`, the metrics, and the page."""

import re
import shutil
import socket
import threading

import httpx
import pytest
import uvicorn
from playwright.sync_api import expect, sync_playwright
from typer.testing import CliRunner

import gmlaas
from gmlaas.cli import app
from gmlaas_server.http.app import create_app
from gmlaas_server.service import Service
from gmlaas_server.settings import exact_settings

ADMIN_KEY = "the-admin-key"
HOSTILE = """<img src=x onerror="document.title='hit'"></td>[b]\u202e""" + "W" * 45
WHY = "with <b>odd</b> ids"

expect.set_options(timeout=60_000)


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


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        (page := browser.new_page()).set_default_timeout(60_000)
        yield page
        browser.close()


@pytest.mark.browser
def test_the_page_signs_in_follows_traffic_clears_and_revokes(url, page):
    with gmlaas.Keys(url) as keys:
        keys.create("a bystander")
        key = keys.create(HOSTILE, budget=100, rate="10/min")
    requests, complaints = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", lambda error: complaints.append(str(error)))

    def sign_in(key):
        page.get_by_label("Admin key").fill(key)
        page.keyboard.press("Enter")

    def press(button, *, confirm):
        page.once("dialog", lambda dialog: dialog.accept() if confirm else dialog.dismiss())
        row.get_by_role("button", name=button).click()

    assert "default-src 'none'" in page.goto(f"{url}/admin").headers["content-security-policy"]
    sign_in(key)
    expect(page.get_by_role("alert")).to_have_text("That is not the admin key.")
    assert "bystander" not in page.content()

    sign_in(ADMIN_KEY)
    row = page.get_by_role("row").filter(has_text="onerror")
    expect(row.locator(".name")).to_have_text(HOSTILE)
    assert (ask(url, key, [1, 3, 5, 7]), ask(url, key, range(10))) == (200, 429)
    expect(row.locator(".throttled")).to_have_text("1")
    expect(row.locator(".state, .queries, .altered, .share, .budget, .level")).to_have_text(
        ["flagged", "4", "1", "25% of answers", "4 of 100", "100%"]
    )
    expect(row).to_contain_text(WHY)
    assert page.locator("img, b").count() == 0 and page.title() == "gmlaas keys"
    for width in (1280, 1000, 340):
        page.set_viewport_size({"width": width, "height": 700})
        assert page.locator("html").evaluate("html => html.scrollWidth") <= width

    press("Revoke", confirm=False)
    press("Clear", confirm=True)
    expect(row.locator(".state, .level")).to_have_text(["active", "not judged"])
    expect(row.get_by_role("button", name="Clear")).to_be_enabled()
    press("Revoke", confirm=True)
    expect(page.locator("#totals")).to_have_text("0 flagged, 1 active, 1 revoked")
    expect(row.get_by_role("button", name="Clear")).to_be_disabled()
    assert ask(url, key, [0]) == 401

    assert all(request.startswith(f"{url}/admin") and ADMIN_KEY not in request for request in requests)
    assert [complaint for complaint in complaints if "401" not in complaint] == []
    assert page.evaluate("localStorage.length + sessionStorage.length + document.cookie.length") == 0

    page.route("**/keys", lambda route: route.abort())
    expect(page.get_by_role("alert")).to_contain_text("Out of date")
    page.get_by_role("button", name="Sign out").click()
    assert "bystander" not in page.content() and page.get_by_label("Admin key").input_value() == ""
