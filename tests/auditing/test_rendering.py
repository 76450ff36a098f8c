"""The report's page."""

import gzip
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
from playwright.sync_api import sync_playwright
from tests.auditing.helpers import read_page
from tests.auditing.outcomes import STORED

from gmlaas.auditing.page import render, rendered

HOSTILE = '<script>alert("x")</script>&' + "w" * 60


def test_a_report_from_before_guard_still_renders(tmp_path):
    stored = Path(__file__).with_name("report-before-guard.json.gz").read_bytes()
    (tmp_path / "report.json").write_bytes(gzip.decompress(stored))
    render(tmp_path)
    page = read_page(tmp_path)
    assert "which turns on the defense decoy." in page and "Plain fidelity" not in page


def hostile(report):
    names = dict.fromkeys(("name", "arch", "dataset"), HOSTILE)
    return rendered(report.model_copy(update={"model": report.model.model_copy(update=names)}))


def test_the_stored_report_says_what_is_still_open():
    page = read_page(STORED)
    assert "flagged at once" in page and "the graph on your server, for $2.71" in page


def test_names_stay_text(report):
    files = hostile(report)
    assert "<script" not in files["report.html"] and "&lt;script&gt;" in files["report.html"]
    assert HOSTILE in "".join(ElementTree.fromstring(files["fidelity.svg"]).itertext())


@pytest.mark.browser
def test_the_page_fits_and_fetches_nothing(report, tmp_path):
    (file := tmp_path / "report.html").write_text(hostile(report)["report.html"], "utf-8")
    with sync_playwright() as driver:
        page, fetched = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page(), []
        page.on("request", lambda request: fetched.append(request.url))
        page.goto(file.as_uri())
        for width in (1400, 900, 760, 380):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") == width
        assert fetched == [file.as_uri()] and HOSTILE in page.inner_text("h1")
        assert page.locator("path.steps").count() == 2 * len(report.given.levels)
        page.emulate_media(media="print")
        assert all(label.is_visible() for label in page.locator("text.end").all())


@pytest.mark.browser
def test_a_phone_shows_risk_price_and_next_step_at_once(report):
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 375, "height": 667})
        page.set_content(rendered(report)["report.html"])
        box = page.locator(".advice").bounding_box()
        assert page.locator("dt").all_inner_texts()[:3] == ["Risk", "Price", "Next step"]
        assert box["y"] + box["height"] < 667
