"""A folder with a table of nodes, one of edges and perhaps one of graphs."""

from pathlib import Path

from gmlaas_shared.card import Task
from gmlaas_shared.datasets.dataset import Dataset
from gmlaas_shared.datasets.files.formats import Source
from gmlaas_shared.datasets.files.joins import join
from gmlaas_shared.datasets.files.layout import advise, data_files, suggest, suggest_joins
from gmlaas_shared.datasets.files.options import DatasetOptions, note, read_options, some
from gmlaas_shared.datasets.files.table import read_table
from gmlaas_shared.datasets.files.table_dataset import from_tables
from gmlaas_shared.datasets.files.text import inner
from gmlaas_shared.datasets.wholegraphs import degree_features
from gmlaas_shared.errors import BadData

TABLES = ("nodes", "edges", "graphs")
SUFFIXES = (".csv", ".tsv", ".parquet", ".feather")


def find(path: Path) -> Source | None:
    if not path.is_dir():
        return None
    options = read_options(path / "dataset.toml")
    files = {kind: path / own.file for kind in TABLES if (own := getattr(options, kind))}
    named = set(files)
    for file in sorted(path.iterdir()):
        kind = inner(file).stem.lower()
        if kind in TABLES and kind not in named and inner(file).suffix.lower() in SUFFIXES:
            if kind not in files:
                files[kind] = file
            elif inner(file) != files[kind]:  # a table that was unpacked beside its archive is the same table
                raise BadData(f"{path} holds both {files[kind].name} and {file.name}: keep one")
    if not files:
        return None
    files |= {f"join {at}": path / own.file for at, own in enumerate(options.join)}
    return Source(path.resolve().name, files, path / "dataset.toml", read_tables)


def read_tables(name: str, files: dict[str, Path], options: DatasetOptions, task: Task | None) -> Dataset:
    beside = next(iter(files.values()))
    if absent := [kind for kind in ("nodes", "edges") if kind not in files]:
        found = data_files(beside.parent)
        raise BadData(
            f"{beside.parent} has {some([file.name for file in found])} but no {absent[0]}.csv"
            + (f". {advise(lines)}" if (lines := suggest(found)) else "")
        )
    nodes, edges, *graphs = (
        read_table(files[kind], options.for_table(kind, files[kind], getattr(options, kind)))
        for kind in TABLES
        if kind in files
    )
    for at, own in enumerate(options.join):
        file = files[f"join {at}"]
        nodes = join(nodes, read_table(file, options.for_table("join", file, own)))
    data = from_tables(name, nodes, edges, graphs[0] if graphs else None, task)
    if not data.classes or data.x.equal(degree_features(data.edge_index, len(data.x))):
        _note_unread(
            [file for file in data_files(beside.parent) if file not in files.values()], beside.parent
        )
    return data


def _note_unread(files: list[Path], folder: Path) -> None:
    """They may have the features or labels that the dataset lacks."""
    if lines := suggest_joins(files):
        note(f"{folder}: {some([file.name for file in files])} not read. {advise(lines)}")
