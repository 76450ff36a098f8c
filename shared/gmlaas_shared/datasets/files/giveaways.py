"""Features that are the label under another name. A model would learn nothing else, and score perfectly."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from gmlaas_shared.datasets.dataset import UNLABELLED
from gmlaas_shared.datasets.files.options import DatasetOptions
from gmlaas_shared.errors import BadData

# Labelled items that agree with an earlier one of their class, outside the commonest class. With fewer, a
# feature may match the labels by chance.
ENOUGH_REPEATS = 20
BLOCK = 2_000  # rows compared at once
SHOWN = 20  # columns in the message


def refuse_label_copies(
    x: Tensor,
    y: Tensor,
    batch: Tensor | None,
    path: Path,
    options: DatasetOptions,
    headers: Sequence[str] = (),
) -> None:
    """Unless the user has listed the features. `headers` are those of `x`'s columns, if each has its own."""
    if options.features is not None or y.ndim > 1:
        return
    if not (columns := _label_copies(x, y, batch)[:SHOWN]):
        return
    if headers:
        names = ", ".join(f'"{headers[column]}"' for column in columns)
        fix = options.hint(f"ignore = [{names}]")
    else:
        names, fix = f"feature {', '.join(map(str, columns))} (counting from 0)", "remove that"
    keep = options.hint('features = ["*"]')
    raise BadData(
        f"{path}: the label can be read off {names}, so every score would be too high; {fix}, "
        f"or if clients really have this feature, {keep}"
    )


def _label_copies(x: Tensor, y: Tensor, batch: Tensor | None) -> list[int]:
    """The columns with one value for each class, if together they tell all classes apart.

    A feature that marks only some classes, as feathers mark birds, is a good feature and no copy.
    """
    sizes = y[y != UNLABELLED].unique(return_counts=True)[1]
    if len(sizes) < 2 or (sizes - 1).sum() - (sizes - 1).max() < ENOUGH_REPEATS:
        return []
    of_nodes = y if batch is None else y[batch]
    rows = (of_nodes != UNLABELLED).nonzero().flatten()
    classes = of_nodes[rows].unique(return_inverse=True)[1]
    examples = x[rows.new_empty(len(sizes)).scatter_(0, classes, rows)]  # any one row of each class
    columns = (examples != examples[0]).any(0).nonzero().flatten()
    for block in torch.arange(len(rows)).split(BLOCK):
        same = x[rows[block, None], columns] == examples[classes[block, None], columns]
        if not len(columns := columns[same.all(0)]):
            return []
    if len(examples[:, columns].unique(dim=0)) < len(sizes):
        return []
    return columns.tolist()
