"""Tables as Markdown, LaTeX and CSV. Whatever a cell's text holds, it stays text."""

import csv
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

Row = Mapping[str, object]

LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
LATEX |= {"<": "$<$", ">": "$>$", "|": "$|$", "[": "{[}"} | {mark: f"\\{mark}" for mark in "&%$#_{}"}


def markdown(rows: Sequence[Row]) -> str:
    head, *body = (f"| {' | '.join(map(markdown_text, line))} |" for line in _lines(rows))
    return "\n".join([head, "| --- " * len(rows[0]) + "|", *body]) + "\n"


def markdown_text(text: str) -> str:
    # An underscore inside a word means nothing in Markdown.
    return re.sub(r"[\\|*`<>\[\]&$~]|\b_|_\b", r"\\\g<0>", " ".join(text.split()))


def latex(rows: Sequence[Row]) -> str:
    head, *body = (
        " & ".join(text.translate(str.maketrans(LATEX)) for text in line) + r" \\" for line in _lines(rows)
    )
    begin = r"\begin{tabular}{" + "l" * len(rows[0]) + "}"
    return "\n".join([begin, r"\hline", head, r"\hline", *body, r"\hline", r"\end{tabular}"]) + "\n"


def write_csv(path: Path, rows: Sequence[Row]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list({name: None for row in rows for name in row}), lineterminator="\n")
        writer.writeheader()
        writer.writerows({name: _not_a_formula(value) for name, value in row.items()} for row in rows)


def _lines(rows: Sequence[Row]) -> Iterable[list[str]]:
    return [list(rows[0]), *([" ".join(str(value).split()) for value in row.values()] for row in rows)]


def _not_a_formula(value: object) -> object:
    return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value
