"""Columns whose whole numbers stand for categories, such as an atom's element, and measure nothing."""

from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from gmlaas_shared.datasets.files.columns import matching
from gmlaas_shared.datasets.files.options import DatasetOptions, note
from gmlaas_shared.errors import BadData
from gmlaas_shared.graphs.tensors import Graph

MOST_CODES = 100_000
MOLECULE_COLUMNS = (9, 3)  # of atoms and of bonds, from OGB's `smiles2graph` and PyG's `from_smiles`


def is_molecules(graph: Graph) -> bool:
    """Whether it has the usual codes of molecules, which are often stored as floats."""
    if graph.batch is None or graph.edge_attr is None:
        return False
    widths = graph.x.shape[1], graph.edge_attr.shape[1]
    return widths == MOLECULE_COLUMNS and bool(_are_codes(graph.x).all() & _are_codes(graph.edge_attr).all())


def count_codes(
    values: Tensor | None,
    setting: str,
    path: Path,
    options: DatasetOptions,
    *,
    headers: Sequence[str] = (),
    integers: bool = False,
) -> tuple[int, ...]:
    """For each column, how many codes it has, or 0 for an ordinary number.

    `setting` is the line of dataset.toml that lists the coded columns. Without it, all are coded if they are
    stored as `integers`, unless they are one-hot. Columns without `headers` are known by their numbers.
    """
    listed = getattr(options, setting)
    if values is None or not values.numel() or not (listed or (listed is None and integers)):
        return ()
    valid, counts = _are_codes(values).all(0), (values.amax(0).long() + 1).clamp(min=2).tolist()
    if listed is None:
        if not valid.all() or (len(counts) > 1 and max(counts) == 2):
            return ()
        what, hint = setting.replace("categories", "features"), options.hint(f"{setting} = []")
        note(f"{path}: read the {what.replace('_', ' ')} as codes of categories; if they are amounts, {hint}")
        return tuple(counts)
    names = list(headers if len(headers) == len(counts) else map(str, range(len(counts))))
    chosen = [0] * len(counts)
    for pattern in listed:
        if not (found := matching(names, [pattern])):
            raise BadData(f"{path}: `{setting}` in {options.file} lists {pattern!r}, which is no feature")
        for column in map(names.index, found):
            count = listed[pattern] if isinstance(listed, dict) else min(counts[column], MOST_CODES)
            if not valid[column] or values[:, column].max() >= count:
                raise BadData(
                    f"{path}, column {names[column]!r}: `{setting}` in {options.file} lists it, so it must "
                    f"hold whole numbers from 0 to {count - 1:,}"
                )
            chosen[column] = count
    return tuple(chosen)


def _are_codes(values: Tensor) -> Tensor:
    return (values >= 0) & (values < MOST_CODES) & (values == values.round())
