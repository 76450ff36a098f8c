"""For a path that holds no dataset as it is: what is there, and the lines of dataset.toml that may settle it.

These are guesses, so they are only ever printed.
"""

import json
import re
from pathlib import Path

from gmlaas_shared.datasets.files.columns import HEADERS, is_number, plain
from gmlaas_shared.datasets.files.formats import FORMATS, find_source
from gmlaas_shared.datasets.files.options import DatasetOptions, some
from gmlaas_shared.datasets.files.table import read_table, split_line
from gmlaas_shared.datasets.files.text import inner, read_bytes
from gmlaas_shared.errors import BadData

PEEKED = 2**18  # bytes of each file
MOST_FILES = 8
EDGE_FILE = re.compile(r"(?i)edge|cites|link|adj")
NO_TABLES = re.compile(r"(?i)^(\.|readme|licen[cs]e|citation)|\.(toml|md|py|ipynb|pdf|log|ya?ml|png|tar)$")
ARCHIVES = (".zip", ".tar", ".tgz", ".7z", ".rar")


def explain(path: Path) -> BadData:
    formats = ", ".join(FORMATS.values())
    if path.is_file():
        if find_source(path.parent):
            return BadData(f"{path} is one file of a dataset: name its folder, {path.parent}")
        if path.suffix.lower() in ARCHIVES or inner(path).suffix == ".tar":
            return BadData(f"{path} is an archive: unpack it, and name the folder")
        return BadData(f"{path} exists, but is none of these: {formats}. For other tables, name their folder")
    entries = sorted(entry for entry in path.iterdir() if not entry.name.startswith("."))
    if not entries:
        return BadData(f"{path} is an empty folder")
    holds = f"{path} holds {some([entry.name + '/' * entry.is_dir() for entry in entries], MOST_FILES)}"
    if inside := next((entry for entry in entries[:100] if find_source(entry)), None):
        return BadData(f"{holds}; name the dataset itself, as in {inside}")
    if lines := suggest(data_files(path)):
        return BadData(f"{holds}, but no nodes.csv and edges.csv. {advise(lines)}")
    return BadData(f"{holds}, which is none of these: {formats}")


def advise(lines: list[str]) -> str:
    return "If they are right, put these lines in its dataset.toml: " + " ".join(
        f"`{line}`" for line in lines
    )


def data_files(folder: Path) -> list[Path]:
    return [
        file for file in sorted(folder.iterdir()) if file.is_file() and not NO_TABLES.search(inner(file).name)
    ]


def suggest(files: list[Path]) -> list[str]:
    tables = {file: rows for file in files[:MOST_FILES] if (rows := _first_rows(file))}
    if len(tables) < 2:
        return []
    edges = max(tables, key=lambda file: (bool(EDGE_FILE.search(file.name)), _repeats_ids(tables[file])))
    others = [file for file in tables if file != edges]
    nodes = max(others, key=lambda file: (inner(file).suffix not in (".json", ".npy"), len(tables[file][0])))
    lines = [
        f"nodes = {_entry(nodes, tables[nodes], alone=len(others) == 1)}",
        f"edges = {_entry(edges, tables[edges], ends=True)}",
    ]
    return lines + suggest_joins([file for file in others if file != nodes])


def suggest_joins(files: list[Path]) -> list[str]:
    entries = [_entry(file, rows) for file in files[:MOST_FILES] if (rows := _first_rows(file))]
    return [f"join = [{', '.join(entries)}]"] if entries else []


def _first_rows(file: Path) -> list[list[str]]:
    """With the header, if it has one. None of a file that is no table."""
    try:
        if inner(file).suffix.lower() in (".json", ".npy", ".parquet", ".feather"):
            frame = read_table(file, DatasetOptions()).frame
            return [frame.columns, *([str(cell) for cell in row] for row in frame.head(100).rows())]
        lines = read_bytes(file, PEEKED).decode("utf-8-sig", "replace").splitlines()
    except BadData:
        return []
    if any("\0" in line for line in lines):
        return []
    return [split_line(line, spaces=True)[1] for line in lines[:100] if line.strip() and line[0] not in "#%"]


def _repeats_ids(rows: list[list[str]]) -> bool:
    return len({row[0] for row in rows}) < len(rows) and len(rows[0]) > 1


def _entry(file: Path, rows: list[list[str]], *, ends: bool = False, alone: bool = False) -> str:
    top, settings = rows[0], []
    headless = any(map(is_number, top[:2])) or any(top[0] in row for row in rows[1:]) or is_number(top[-1])
    if headless and not (top[0].isidentifier() and top[1:2] == ["0"] and top[2:3] == ["1"]):
        settings.append("header = false")
        if not ends and len(top) == 1:
            settings.append("by_row = true")
        if not ends and (not is_number(top[-1]) or (len(top) <= 2 and not alone)):
            settings.append("label = -1")
    elif ends and not all(any(plain(name) in HEADERS[end] for name in top) for end in ("source", "target")):
        settings.append('columns = ["source", "target"]')
    elif not ends and top[0] and not any(plain(name) in HEADERS["id"] for name in top):
        settings.append(f"id = {json.dumps(top[0])}")
    if inner(file).suffix.lower() == ".json" and len({row[-1].count(",") for row in rows[1:]}) > 1:
        settings.append('multi_hot = ["features"]')
    name = json.dumps(file.name, ensure_ascii=False)
    return f"{{ file = {name}, {', '.join(settings)} }}" if settings else name
