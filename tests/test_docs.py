import re
from collections import Counter
from importlib import import_module
from inspect import getmembers, isfunction

import pytest
from experiments.tables import RESULTS, ROOT, TABLE, filled, pages

from gmlaas.experiments.cell import RECORDS, read_records
from gmlaas.experiments.grid import cells_of
from gmlaas.experiments.study import read_study
from gmlaas_attacker.attacks import ATTACKS
from gmlaas_server.defenses import DEFENSES

STUDIES = sorted((ROOT / "experiments/studies").rglob("*.toml"))
every_page = pytest.mark.parametrize("page", pages(), ids=lambda page: str(page.relative_to(ROOT)))


def without_blocks(page):
    return re.sub(r"(?ms)^```.*?^```$", "", page.read_text("utf-8"))


def links(page):
    """The file and the anchor of each link within the repository."""
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", without_blocks(page)):
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"(?m)^#+ (.+)", without_blocks(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@every_page
def test_pages_show_the_stored_results(page):
    text = page.read_text("utf-8")
    assert text.count("<!-- table:") == len(TABLE.findall(text))
    assert filled(text) == text, "run python -m experiments.tables"


def test_each_table_stands_once():
    shown = Counter(
        (found["module"], found["function"])
        for page in pages()
        for found in TABLE.finditer(page.read_text("utf-8"))
    )
    written = Counter(
        (file.stem, name)
        for file in (ROOT / "experiments/tables").glob("[a-z]*.py")
        if file.stem != "records"
        for name, function in getmembers(import_module(f"experiments.tables.{file.stem}"), isfunction)
        if function.__module__ == f"experiments.tables.{file.stem}" and not name.startswith("_")
    )
    assert shown == written


@pytest.mark.parametrize("file", STUDIES, ids=lambda file: file.stem)
def test_stored_results_come_from_todays_settings(file):
    stored = read_records(RESULTS / file.stem)
    assert [record.cell for record in stored if not record.error] == cells_of(read_study(file), file.parent)


def test_a_study_keeps_only_its_records_and_the_plots_that_a_page_shows():
    linked = {file for page in pages() for file, _ in links(page)}
    kept = [file for study in STUDIES for file in (RESULTS / study.stem).iterdir()]
    assert kept
    assert [file for file in kept if file.name != RECORDS and file.resolve() not in linked] == []


@every_page
def test_links_resolve_with_their_anchors(page):
    for file, anchor in links(page):
        assert file.exists(), f"there is no {file}"
        assert not anchor or anchor in anchors(file), f"{file} has no heading for #{anchor}"


def test_the_readme_lists_every_page():
    readme = ROOT / "README.md"
    assert set(pages()) - {file for file, _ in links(readme)} == {readme}


@every_page
def test_no_page_keeps_score_against_goals(page):
    prose = re.sub(r"`[^`]*`|\]\([^)]*\)", "", without_blocks(page))  # a column may be named `target`
    # A query's `targets` are nodes, so only a goal's wording counts.
    assert re.findall(r"(?i)\b(?:our targets?|targets? (?:of|is|was) \d+|met|missed)\b", prose) == []


@pytest.mark.parametrize(
    ("page", "methods"), [("attacks", ATTACKS), ("defenses", DEFENSES)], ids=["attacks", "defenses"]
)
def test_one_page_describes_every_method(page, methods):
    text = (ROOT / f"docs/methods/{page}.md").read_text("utf-8")
    assert [name for name in methods if f"`{name}`" not in text] == []
