"""The operator's page and `/docs` in a browser, behind an https proxy, with no other host in reach."""

import json
import shutil
import socket
import subprocess
import threading

import httpx
import pytest
import uvicorn
from benchmarks.stack import nginx
from playwright.sync_api import expect, sync_playwright

import gmlaas
from gmlaas_server.http.app import create_app
from gmlaas_server.service import Service
from gmlaas_server.settings import exact_settings

pytestmark = [pytest.mark.browser, pytest.mark.nginx]

ADMIN_KEY = "the-admin-key"
HOSTILE = """<img src=x onerror="document.title='hit'"></td>[b]\u202e""" + "W" * 45

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def url(victim, graph_victim, wait_for):
    """A server in a thread, which starts in a fraction of a process's time."""
    policy = {"defense": ["tests.server.plugins:Odd"], "flip_after": 3, "flip_prob": 1}
    service = Service(exact_settings(model=[victim, graph_victim], device="cpu", **policy))
    server = uvicorn.Server(uvicorn.Config(create_app(service, ADMIN_KEY), log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        wait_for(lambda: server.started)
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        server.should_exit = True
        thread.join()


@pytest.fixture(scope="module")
def proxy(url, tmp_path_factory):
    pem = (folder := tmp_path_factory.mktemp("proxy")) / "site.pem"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=127.0.0.1"
    subprocess.run(
        ["openssl", *request.split(), "-keyout", pem, "-out", pem], check=True, capture_output=True
    )
    with nginx(folder / "nginx", [url], certificate=pem) as address:
        yield address


@pytest.fixture(scope="module")
def keys(url, tmp_path_factory):
    (file := tmp_path_factory.mktemp("admin") / "admin.key").write_text(ADMIN_KEY)
    with gmlaas.Keys(url, admin_key_file=file) as keys:
        for number in range(60):
            keys.create(f"customer {number:02}")
        yield keys


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page(browser, proxy):
    """It fails a test whose page asks another host, or has a script error."""
    faults = []
    (page := browser.new_page(ignore_https_errors=True)).set_default_timeout(60_000)
    page.clock.install()
    page.route(lambda address: not address.startswith(proxy), lambda route: route.abort())
    page.on("request", lambda sent: sent.url.startswith((proxy, "data:")) or faults.append(sent.url))
    page.on("request", lambda sent: ADMIN_KEY in sent.url and faults.append(sent.url))
    page.on("pageerror", lambda error: faults.append(str(error)))
    page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
    page.on("dialog", lambda dialog: dialog.accept())
    yield page
    page.close()
    assert faults == []


def sign_in(page, key=ADMIN_KEY):
    page.get_by_label("Admin key").fill(key)
    page.keyboard.press("Enter")


@pytest.fixture
def admin(page, proxy, keys):
    page.goto(f"{proxy}/admin")
    sign_in(page)
    expect(page.locator("#keys tbody tr")).to_have_count(50)
    return page


def ask(url, key, nodes):
    headers = {"Authorization": f"Bearer {key}"}
    return httpx.post(f"{url}/v1/models/digits/predict", headers=headers, json={"nodes": nodes}).status_code


def poll(page):
    page.clock.run_for(2000)


def search(page, text):
    page.get_by_label("Search by name or id").fill(text)
    expect(page.locator("#range")).to_have_text("1 to 1 of 1")
    return page.locator("#keys tbody tr")


def test_no_redirect_leaves_https(proxy):
    for path, target in {
        "/admin": "/admin/",
        "/docs/": "/docs",
        "/v2/health/live/?a=1": "/v2/health/live?a=1",
    }.items():
        reply = httpx.get(proxy + path, verify=False, follow_redirects=True)
        assert (reply.status_code, reply.url) == (200, proxy + target)


def test_only_the_admin_key_signs_in_and_nothing_outlasts_signing_out(page, proxy, keys):
    assert "default-src 'none'" in page.goto(f"{proxy}/admin/").headers["content-security-policy"]
    sign_in(page, keys.create("no operator"))
    expect(page.get_by_role("alert")).to_have_text("That is not the admin key.")
    assert "customer" not in page.content()
    sign_in(page)
    page.get_by_role("button", name="customer 07").click()
    page.keyboard.press("Escape")
    assert page.evaluate("localStorage.length + sessionStorage.length + document.cookie.length") == 0
    page.get_by_role("button", name="Sign out").click()
    assert "customer" not in page.content() and page.get_by_label("Admin key").input_value() == ""


def test_a_key_is_created_spent_raised_and_rotated(admin, url):
    admin.get_by_role("button", name="New key").click()
    admin.get_by_label("Name", exact=True).fill(HOSTILE)
    admin.get_by_label("Budget").fill("2/month")
    admin.get_by_label("Rate").fill("often")
    admin.get_by_role("button", name="Save").click()
    expect(admin.locator("#outcome")).to_contain_text("Not done: rate")
    admin.get_by_label("Rate").fill("1000/day")
    admin.get_by_label("Burst").fill("50")
    admin.get_by_role("button", name="Save").click()
    expect(admin.locator("#outcome")).to_have_text("Created.")
    key = admin.locator("#secret code").inner_text()
    assert (ask(url, key, [0, 2]), ask(url, key, [4])) == (200, 429)
    admin.keyboard.press("Escape")

    row = search(admin, "onerror")
    expect(row.locator(".name, .state, .last-used, .recent, .refused, .budget, .rate")).to_have_text(
        [HOSTILE, "budget spent", "just now", "2", "1", "2 of 2 this month", "1000/day"]
    )
    row.click()
    expect(admin.locator("#hours tbody")).to_contain_text("1 budget-spent")
    assert key not in admin.content() and admin.locator("img, b").count() == 0
    expect(admin.locator("#facts")).to_contain_text("1000/day, 50 at once")
    for width in (1280, 1000, 340):
        admin.set_viewport_size({"width": width, "height": 700})
        assert row.locator("td:has(.state)").evaluate("cell => cell.scrollWidth <= cell.clientWidth")
        assert admin.locator("html").evaluate("html => html.scrollWidth") <= width
        assert admin.locator("#key").evaluate("dialog => dialog.scrollWidth") <= width

    admin.get_by_label("Budget").fill("100")
    admin.get_by_role("button", name="Save").click()
    expect(row.locator(".state, .rate")).to_have_text(["active", "1000/day"])
    admin.get_by_role("button", name="New secret").click()
    expect(admin.locator("#outcome")).to_have_text("Replaced.")
    assert (ask(url, key, [4]), ask(url, admin.locator("#secret code").inner_text(), [4])) == (401, 200)


def test_keys_are_sorted_and_paged(admin):
    admin.get_by_label("Search by name or id").fill("CUSTOMER")
    admin.get_by_role("button", name="Key", exact=True).click()
    expect(admin.locator("#range")).to_have_text("1 to 50 of 60")
    admin.get_by_role("button", name="Next").click()
    expect(admin.locator("#keys .name")).to_have_text([f"customer {number}" for number in range(50, 60)])
    admin.locator("[data-sort=name]").click()
    expect(admin.locator("#keys .name").first).to_have_text("customer 59")


def test_a_flag_moves_no_row_and_is_seen_from_anywhere(admin, url, keys):
    def places():
        return admin.locator("#keys tbody tr").evaluate_all(
            "rows => rows.map(row => [row.dataset.id, row.getBoundingClientRect().top])"
        )

    admin.get_by_role("button", name="Next").scroll_into_view_if_needed()
    before = places()
    ask(url, keys.rotate("customer 30"), [1, 3, 5, 7])
    keys.revoke("customer 05")
    poll(admin)
    expect(admin.get_by_text("Newly flagged: customer 30")).to_be_in_viewport()
    expect(admin.locator("[data-state=revoked] .name")).to_have_text("customer 05")
    admin.route("**/keys?*", lambda route: route.abort())
    poll(admin)
    expect(admin.get_by_role("alert")).to_contain_text("Out of date")
    expect(admin.get_by_role("alert")).to_be_in_viewport()
    assert places() == before

    admin.unroute("**/keys?*")
    admin.get_by_role("button", name="Show flagged keys").click()
    expect(admin.locator("#keys .name")).to_have_text(["customer 30"])
    admin.locator("#keys .name").click()
    expect(admin.locator("#facts")).to_contain_text("with <b>odd</b> ids")
    expect(admin.locator("#facts")).to_contain_text("1 of 4 answers")
    admin.get_by_role("button", name="Clear evidence").click()
    expect(admin.locator("#keys .state, #keys .level")).to_have_text(["active", "\N{EN DASH}"])


def test_a_revocation_whose_reply_is_lost_is_not_called_a_failure(admin, keys):
    search(admin, "customer 41").click()
    admin.route("**/revoke", lambda route: route.abort())
    admin.get_by_role("button", name="Revoke").click()
    expect(admin.locator("#outcome")).to_contain_text("It may still have been done")
    keys.revoke("customer 41")  # as the lost request did
    poll(admin)
    expect(admin.locator("#outcome")).to_have_text("Revoked.")


def test_docs_try_the_second_model_with_no_internet(page, proxy, keys):
    page.goto(f"{proxy}/docs")
    page.get_by_role("button", name="Authorize").first.click()
    scheme = page.locator(".auth-container", has_text="client key")
    scheme.get_by_role("textbox").fill(keys.create("reader"))
    scheme.get_by_role("button", name="Apply credentials").click()
    expect(scheme).to_contain_text("Authorized")
    page.get_by_role("button", name="Close").first.click()
    page.locator("[data-path='/v1/models/graphs/predict']").click()
    expect(page.locator(".responses-table .example").first).to_contain_text('"labels"')
    page.get_by_role("button", name="Try it out").click()
    page.get_by_role("button", name="Execute").click()
    answer = page.locator(".live-responses-table .microlight").first.inner_text()
    assert len(json.loads(answer).get("labels", [])) == 1, answer
