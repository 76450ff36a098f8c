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
from gmlaas_shared.outputs.values import Values

TOLERANCE = 0.02  # of a probability, or between tied logits: what half precision or two decimals may change
OTHER_UNITS = 0.25  # in R²


def kind_of(scores: Tensor, kind: str = "classes") -> Returns | None:
    """None where the numbers could mean several things."""
    unit = bool(((scores >= 0) & (scores <= 1)).all())
    if kind == "labels" or scores.shape[1] == 1:  # logits of one sign would give every row the same answer
        return "probs" if unit else "logits" if scores.min() < 0 < scores.max() else None
    if unit:
        return "probs" if (scores.sum(1) - 1).abs().max() <= TOLERANCE else None
    return "log-probs" if scores.logsumexp(1).abs().max() <= TOLERANCE else "logits"


def fits(columns: int, data: Dataset) -> bool:
    return columns == data.classes or (columns, data.classes, data.kind) == (1, 2, "classes")


def settle_kind(scores: Tensor, given: Returns | None, data: Dataset) -> Returns:
    columns, span = scores.shape[1], f"from {scores.min():.3g} to {scores.max():.3g}"
    if not fits(columns, data):
        hint = ""
        if data.task != "link" and (columns == 1 or data.kind != "classes"):
            hint = (
                "; if its labels are of another kind, set `kind` in dataset.toml: classes, labels or values"
            )
        elif data.task != "link" and columns > data.classes:
            hint = "; name the class of each with --classes"
        raise BadModel(
            f"the model gives {columns} score(s) a row, but {data.name} has {data.classes} {data.kind}{hint}"
        )
    if scores.isnan().any():
        raise BadModel(f"the model returns NaN on {data.name}")
    if data.kind == "values":
        if given:
            raise BadSetting(f"--returns is for scores of classes or labels, but {data.name} has values")
        return "logits"  # which are served as they are
    found = kind_of(scores, data.kind)
    if (kind := given or found) is None:
        raise BadModel(
            f"the model's scores run {span}; say what they are with --returns logits, log-probs or probs"
        )
    # Log-probabilities of classes are logits too.
    alike = data.kind == "classes" and columns > 1 and "probs" not in (found, kind)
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
    if data.kind != "classes":
        if saved.shape[1] != data.classes:
            raise BadData(f"{file} has {saved.shape[1]} columns, but there are {data.classes} {data.kind}")
        return Predictions(batch, saved)
    if saved.shape[1] == 1 and torch.isin(saved, torch.arange(data.classes)).all():
        return Predictions(batch._replace(labels=saved[:, 0].long()), None)
    if max(saved.shape[1], 2) != data.classes:
        raise BadData(f"{file} holds neither class numbers below {data.classes} nor a score for each class")
    return Predictions(batch._replace(labels=as_logits(saved, kind_of(saved) or "logits").argmax(1)), saved)


def disagreement(logits: Tensor, saved: Predictions, data: Dataset) -> str | None:
    """How many rows differ, with an example."""
    if data.kind != "classes":
        return _disagreement_by_output(logits, saved, data)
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


def other_units(values: Tensor, truth: Tensor, data: Dataset) -> str | None:
    """Where a line through the answers explains far more of the labels than the answers themselves do."""
    for column in range(data.classes):
        known = ~truth[:, column].isnan()
        own, true = values[known, column].double(), truth[known, column].double()
        if len(own) < 10 or not own.std() > 0:
            continue
        slope = ((own - own.mean()) * true).mean() / own.var(correction=0)
        offset = true.mean() - slope * own.mean()
        before, after = (
            Values().agreement(each[:, None], true[:, None]) for each in (own, slope * own + offset)
        )
        if after - before > OTHER_UNITS:
            return (
                f"the labels of output {data.class_name(column)} are near {slope:.4g} * answer {offset:+.4g}"
            )
    return None


def _disagreement_by_output(logits: Tensor, saved: Predictions, data: Dataset) -> str | None:
    assert saved.scores is not None
    theirs, ours = saved.scores, logits
    if data.kind == "values":
        spread = (data.y - data.y.nanmean(0)).square().nanmean(0).sqrt().nan_to_num()
        wrong = ~((ours - theirs).abs() <= TOLERANCE * spread + 1e-5 * theirs.abs())
    elif ((theirs == 0) | (theirs == 1)).all():
        ours = (logits > 0).float()
        wrong = (ours != theirs) & (logits.abs() > TOLERANCE)
    else:
        theirs = as_logits(theirs, kind_of(theirs, data.kind) or "logits", data.kind).sigmoid()
        ours = logits.sigmoid()
        wrong = ~((ours - theirs).abs() <= TOLERANCE)
    if not wrong.any():
        return None
    row, column = wrong.nonzero()[0].tolist()
    return (
        f"{_count(wrong.any(1))}: {_item(row, saved.batch, data)} has {theirs[row, column]:.4g} "
        f"for output {data.class_name(column)}, but the model gives {ours[row, column]:.4g}"
    )


def _count(wrong: Tensor) -> str:
    return f"{int(wrong.sum()):,} of {len(wrong):,} rows"


def _item(row: int, batch: Batch, data: Dataset) -> str:
    if data.task == "graph":
        return f"its prediction number {row + 1}"
    nodes = batch.rows[[row]] if batch.graph.pairs is None else batch.graph.pairs[:, row]
    names = ", ".join(data.ids[node] if data.ids else str(node) for node in nodes.tolist())
    return f"its {'pair' if data.task == 'link' else 'node'} {names}"
