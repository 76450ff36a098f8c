"""Cheaper audits, and a reading of the page that checks its charts against its tables."""

import re
from xml.etree import ElementTree

import pytest

from gmlaas.auditing.measuring import suite
from gmlaas.auditing.page import read_report
from gmlaas.auditing.page.charts import Axes

EVERY_VARIANT = suite.variants_in


def only(patch, *names):
    """For time. The other attacks have tests of their own."""

    def variants_in(situation):
        return [(method, each) for method, each in EVERY_VARIANT(situation) if method + each.suffix in names]

    patch.setattr(suite, "variants_in", variants_in)


def read_page(folder):
    """The text of report.html, once its charts are known to agree with its tables and its headline."""
    page, axes = (folder / "report.html").read_text(), Axes(read_report(folder).options.budget)
    assert {*re.findall(r'href="#(\w+)"', page)} <= {*re.findall(r'id="(\w+)"', page)}
    figures = [ElementTree.fromstring(each) for each in re.findall(r"(?s)<figure>.*?</figure>", page)]
    assert len(figures) == len(read_report(folder).given.levels)
    for figure in figures:
        lines = [_corners(path.get("d")) for path in figure.iterfind(".//path[@class='steps']")]
        scores = [cell.text for cell in figure.iterfind(".//tr[@class='score']/td/b")]
        assert scores == [label.text for label in figure.iterfind(".//text[@class='end']")]
        for column, (line, score) in enumerate(zip(lines, scores, strict=True)):
            assert line[-1][1] == pytest.approx(axes.y(float(score.strip("≥ %")) / 100), abs=0.2)
            for row in figure.iterfind(".//tr[@data-score]"):
                height, stated = axes.y(float(row.get("data-score"))), row.findall("td")[column].text
                if stated:
                    before = [y for x, y in line if x < axes.x(int(re.sub(r"\D", "", stated)))]
                    assert line[len(before) :][0][0] == axes.x(int(re.sub(r"\D", "", stated)))
                    assert min(before, default=height) >= height >= min(y for _, y in line)
                else:
                    assert line[-1][1] >= height
    if claim := re.search(r"<h1>.* in at most ([\d,]+) queries", page):
        assert f"≤ {claim[1]}<" in page
    return page


def _corners(path):
    """Only level and upright strokes match."""
    start, rises = re.fullmatch(r"M([\d.]+ [\d.]+)((?:H[\d.]+V[\d.]+)*)H[\d.]+", path).groups()
    return [tuple(map(float, pair)) for pair in [start.split(), *re.findall(r"H([\d.]+)V([\d.]+)", rises)]]
