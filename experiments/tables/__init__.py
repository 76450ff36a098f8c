"""The tables of the README and docs/, made from experiments/results/.

A line `<!-- table: MODULE.FUNCTION -->` on a page is followed by the rows that this function returns.
"""

import re
from importlib import import_module
from pathlib import Path

from gmlaas.experiments.tables import markdown

ROOT = Path(__file__).parents[2]
RESULTS = ROOT / "experiments/results"
TABLE = re.compile(r"(?P<marker><!-- table: (?P<module>\w+)\.(?P<function>\w+) -->\n)(?:\|.*\n)*")


def pages() -> list[Path]:
    return [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def filled(text: str) -> str:
    def table(found: re.Match[str]) -> str:
        rows = getattr(import_module(f"{__name__}.{found['module']}"), found["function"])
        return found["marker"] + markdown(rows())

    return TABLE.sub(table, text)


def fill_pages() -> None:
    for page in pages():
        before = page.read_text("utf-8")
        if (after := filled(before)) != before:
            page.write_text(after, "utf-8")
            print(f"Changed {page.relative_to(ROOT)}. Check the text around its tables.")
