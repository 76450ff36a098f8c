"""What a model's scores mean, and whether they are the ones that its owner got."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from gmlaas_server.offline.importing.weights import read_saved
from gmlaas_shared.datasets import Batch, Dataset
from gmlaas_shared.datasets.owner_tables import Predictions, read_predictions
from gmlaas_shared.errors import BadData, BadModel, BadSetting
from gmlaas_shared.models.imported import Returns
from gmlaas_shared.models.imported.recipe import as_logits

TOLERANCE = 0.02  # of a probability, or between tied logits: what half precision or two decimals may change


def kind_of(scores: Tensor) -> Returns | None:
    """None where the numbers could mean several things."""
    unit = bool(((scores >= 0) & (scores <= 1)).all())
    if scores.shape[1] == 1:  # logits of one sign would give every row the same class
        return "probs" if unit else "logits" if scores.min() < 0 < scores.max() else None
    if unit:
        return "probs" if (scores.sum(1) - 1).abs().max() <= TOLERANCE else None
    return "log-probs" if scores.logsumexp(1).abs().max() <= TOLERANCE else "logits"


def settle_kind(scores: Tensor, given: Returns | None, data: Dataset) -> Returns:
    columns, span = scores.shape[1], f"from {scores.min():.3g} to {scores.max():.3g}"
    if max(columns, 2) != data.classes:
        hint = "; name the class of each with --classes" * (columns > data.classes and data.task != "link")
        raise BadModel(
            f"the model gives {columns} score(s) a row, but {data.name} has {data.classes} classes{hint}"
        )
    if scores.isnan().any():
        raise BadModel(f"the model returns NaN on {data.name}")
    found = kind_of(scores)
    if (kind := given or found) is None:
        raise BadModel(
            f"the model's scores run {span}; say what they are with --returns logits, log-probs or probs"
        )
    alike = columns > 1 and "probs" not in (found, kind)  # log-probabilities are logits too
    if found not in (None, kind) and not alike:
        raise BadSetting(f"--returns is {kind}, but the model's scores, {span}, are {found}")
    return kind


def read_saved_predictions(file: Path, data: Dataset) -> Predictions:
    """A table, or an array of labels or scores for every row or for the test rows."""
    if file.suffix.lower() == ".npy":
        try:
            saved = torch.from_numpy(np.load(file))
        except (ValueError, TypeError, EOFError):
            raise BadData(f"{file} holds no array of numbers") from None
    elif file.suffix.lower() in (".pt", ".pth"):
        saved = read_saved(file, "save one tensor")
    else:
        return read_predictions(file, data)
    if data.task == "link":
        raise BadData("a link model's predictions must name their pairs: use a table with source and target")
    rows = {len(data.test): data.test, len(data.y): torch.arange(len(data.y))}
    if not isinstance(saved, Tensor) or saved.ndim not in (1, 2) or len(saved) not in rows:
        raise BadData(
            f"{file} must hold one tensor of {len(data.y):,} rows, or of the {len(data.test):,} test rows"
        )
    batch, saved = data.select(rows[len(saved)]), saved.detach().reshape(len(saved), -1).float()
    if saved.shape[1] == 1 and torch.isin(saved, torch.arange(data.classes)).all():
        return Predictions(batch._replace(labels=saved[:, 0].long()), None)
    if max(saved.shape[1], 2) != data.classes:
        raise BadData(f"{file} holds neither class numbers below {data.classes} nor a score for each class")
    return Predictions(batch._replace(labels=as_logits(saved, kind_of(saved) or "logits").argmax(1)), saved)


def disagreement(logits: Tensor, saved: Predictions, data: Dataset) -> str | None:
    """How many rows differ, with an example."""
    labels, probs = saved.batch.labels, logits.softmax(1)
    wrong = logits.amax(1) - logits.gather(1, labels[:, None])[:, 0] > TOLERANCE
    if wrong.any():
        row = int(wrong.nonzero()[0])
        theirs, ours = (data.class_name(int(label)) for label in (labels[row], logits[row].argmax()))
        return (
            f"{_count(wrong)}: {_item(row, saved.batch, data)} has class {theirs}, but the model gives {ours}"
        )
    if saved.scores is None or (kind := kind_of(saved.scores)) is None:
        return None
    expected = as_logits(saved.scores, kind).softmax(1)
    if (wrong := ~((probs - expected).abs().amax(1) <= TOLERANCE)).any():
        row = int(wrong.nonzero()[0])
        column = int((probs - expected)[row].abs().argmax())
        return (
            f"{_count(wrong)}: {_item(row, saved.batch, data)} has probability {expected[row, column]:.3f} "
            f"for class {data.class_name(column)}, but the model gives {probs[row, column]:.3f}"
        )
    return None


def _count(wrong: Tensor) -> str:
    return f"{int(wrong.sum()):,} of {len(wrong):,} rows"


def _item(row: int, batch: Batch, data: Dataset) -> str:
    if data.task == "graph":
        return f"its prediction number {row + 1}"
    nodes = batch.rows[[row]] if batch.graph.pairs is None else batch.graph.pairs[:, row]
    names = ", ".join(data.ids[node] if data.ids else str(node) for node in nodes.tolist())
    return f"its {'pair' if data.task == 'link' else 'node'} {names}"
