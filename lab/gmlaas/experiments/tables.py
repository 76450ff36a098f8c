"""Tables as Markdown, LaTeX and CSV. Whatever a cell's text holds, it stays text."""

import csv
import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

Row = Mapping[str, object]

LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
LATEX |= {"<": "$<$", ">": "$>$", "|": "$|$", "[": "{[}", "*": "{*}", "†": r"$^\dagger$"}
LATEX |= {mark: f"\\{mark}" for mark in "&%$#_{}"}
NAME_WIDTH, HEADING_WIDTH = 22, 11  # in characters


def markdown(rows: Sequence[Row]) -> str:
    head, *body = (f"| {' | '.join(map(markdown_text, line))} |" for line in _lines(rows))
    return "\n".join([head, "| --- " * len(rows[0]) + "|", *body]) + "\n"


def markdown_text(text: str) -> str:
    # An underscore inside a word means nothing in Markdown.
    return re.sub(r"[\\|*`<>\[\]&$~]|\b_|_\b", r"\\\g<0>", " ".join(text.split()))


def latex(rows: Sequence[Row]) -> str:
    return _tabular([list(map(_latex_text, line)) for line in _lines(rows)], "l" * len(rows[0]))


def latex_float(rows: Sequence[Row], caption: str) -> str:
    """A captioned table whose first column names the rows. Long names take several lines."""
    head, *body = _lines(rows)
    lines = [[_stacked(head[0], NAME_WIDTH, "l"), *(_stacked(text, HEADING_WIDTH, "c") for text in head[1:])]]
    lines += [[_stacked(name, NAME_WIDTH, "l"), *map(_latex_text, figures)] for name, *figures in body]
    return "\n".join(
        [
            r"\begin{table*}",
            r"\centering\footnotesize\setlength{\tabcolsep}{3pt}\renewcommand{\arraystretch}{1.15}",
            rf"\caption{{{_latex_text(caption)}}}\smallskip",
            _tabular(lines, "l" + "c" * (len(head) - 1)) + r"\end{table*}",
            "",
        ]
    )


def write_csv(path: Path, rows: Sequence[Row]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list({name: None for row in rows for name in row}), lineterminator="\n")
        writer.writeheader()
        writer.writerows({name: _not_a_formula(value) for name, value in row.items()} for row in rows)


def _tabular(lines: list[list[str]], columns: str) -> str:
    head, *body = (" & ".join(line) + r" \\" for line in lines)
    begin = rf"\begin{{tabular}}{{{columns}}}"
    return "\n".join([begin, r"\hline", head, r"\hline", *body, r"\hline", r"\end{tabular}"]) + "\n"


def _stacked(text: str, width: int, alignment: str) -> str:
    if len(text) <= width:
        return _latex_text(text)
    lines = r"\\".join(map(_latex_text, textwrap.wrap(text, width)))
    return rf"\begin{{tabular}}{{@{{}}{alignment}@{{}}}}{lines}\end{{tabular}}"


def _latex_text(text: str) -> str:
    return " ".join(text.split()).translate(str.maketrans(LATEX))


def _lines(rows: Sequence[Row]) -> Iterable[list[str]]:
    return [list(rows[0]), *([" ".join(str(value).split()) for value in row.values()] for row in rows)]


def _not_a_formula(value: object) -> object:
    return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value
