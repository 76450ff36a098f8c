import importlib
import re
from pathlib import Path

import pytest

from gmlaas.experiments.cell import read_records
from gmlaas.experiments.grid import cells_of
from gmlaas.experiments.study import read_study

ROOT = Path(__file__).parents[1]
STUDIES = sorted(
    path for path in (ROOT / "experiments").rglob("*.toml") if not path.stem.startswith("published")
)


def test_pages_show_the_stored_results(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "experiments")
    scripts = [importlib.import_module(file.stem) for file in (ROOT / "experiments").glob("*.py")]
    tables = {script.PAGE: script.TABLES for script in scripts if hasattr(script, "PAGE")}
    for page in (ROOT / "docs").glob("*.md"):
        text = page.read_text("utf-8")
        assert set(re.findall("<!-- table: (.+) -->", text)) == set(tables.get(page, {})), page.name
        assert importlib.import_module("pages").filled(page, tables.get(page, {})) == text, page.name


@pytest.mark.parametrize("file", STUDIES, ids=lambda file: file.stem)
def test_stored_results_come_from_todays_settings(file):
    stored = read_records(ROOT / "experiments/results" / file.stem)
    assert [record.cell for record in stored if not record.error] == cells_of(read_study(file), file.parent)


def test_links_between_pages_resolve():
    for page in [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
