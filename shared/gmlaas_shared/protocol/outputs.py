"""Finding the answer among the outputs of somebody else's model, and reading it as logits."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any, Literal, Protocol

import numpy as np
import orjson
from pydantic import BaseModel

from gmlaas_shared.errors import Invalid
from gmlaas_shared.outputs.base import described
from gmlaas_shared.protocol import codec
from gmlaas_shared.protocol.codec import Tensor
from gmlaas_shared.protocol.inputs import plain_name
from gmlaas_shared.query import Floats

Scores = Literal["logits", "log-probs", "probs"]
Outputs = Mapping[str, Tensor]

ONLY_LABELS = {"labels", "label", "class", "classes", "class_id", "class_ids"}
LABELS = ONLY_LABELS | {"prediction", "predictions"}
PROBABILITIES = {"probs", "prob", "probabilities", "probability", "proba", "softmax", "sigmoid"}
LOGITS = {"logits", "logit"}
OTHER_SCORES = LOGITS | {"log_probs", "log_softmax", "scores", "score", "values", "value"}
CERTAIN = 30.0  # the lead in logits of a label that came without scores
TOLERANCE = 0.02  # of a sum of probabilities, in half precision or two decimals
TINY = np.finfo(np.float32).tiny


class Shape(Protocol):
    """A card or a spec."""

    @property
    def kind(self) -> str: ...

    @property
    def classes(self) -> int: ...


class Ambiguous(Invalid):
    """The user has to name the output, or say what it holds."""


class Reading(BaseModel, frozen=True):
    """Where a model's answer is and what it means. It is settled once, so that all replies are read alike."""

    output: str
    returns: Scores | Literal["labels", "values"]
    labels: str | None = None  # an output of labels beside one of scores

    @np.errstate(all="ignore")  # the result is checked
    def logits(self, outputs: Outputs, rows: int, model: Shape) -> Floats:
        """Of shape [rows, classes]. One score for two classes is that of the second."""
        table, widths = outputs.get(self.output), _widths(model, labels=self.returns == "labels")
        if table is None or len(table) != rows or table.shape[1] not in widths:
            what = self.returns if self.returns in ("labels", "values") else "scores"
            raise Invalid(f"expected {what} of shape [{rows}, {widths[0]}], got {described(outputs)}")
        if self.returns == "labels":
            return _logits_of_labels(table, model)
        alone = model.kind == "labels" or table.shape[1] == 1  # each score is that of a yes or no
        if self.returns == "probs" and (table.min() < 0 or table.max() > 1 + TOLERANCE):
            raise Ambiguous(f"gave probabilities in {self.output} and then other numbers; give --returns")
        if self.returns == "probs" or (self.returns == "log-probs" and alone):
            probs = table.astype(np.float64) if self.returns == "probs" else np.exp(table, dtype=np.float64)
            floored = np.maximum(probs, TINY)
            table = np.log(floored)
            if alone:
                against = np.maximum(1 - probs, TINY)
                table = table - np.log(against)
        elif self.returns != "values":
            table = np.where(table == -np.inf, np.float32(-1e30), table)  # a class that is ruled out
        logits = np.zeros((rows, model.classes), np.float32)
        logits[:, -table.shape[1] :] = table
        if not np.isfinite(logits).all():
            raise Invalid("its scores are not finite")
        return logits


def numeric_outputs(body: bytes, header_length: str | None, rows: int) -> dict[str, Tensor]:
    """A reply's outputs as tables. Text and arrays of more dimensions are passed over."""
    # In a malformed message, the codec names the fault.
    with suppress(ValueError, TypeError, LookupError, AttributeError, RecursionError):
        if outputs := _numeric(body, int(header_length or len(body))):
            return {name: _table(tensor, rows) for name, tensor in outputs.items()}
    decoded = codec.decode(body, header_length, "outputs")[1]
    return {name: _table(tensor, rows) for name, tensor in decoded.items()}


def find_reading(
    outputs: Outputs, rows: int, model: Shape, named: str | None = None, returns: Scores | None = None
) -> Reading:
    """By the outputs' shapes, names and numbers. A doubt is an error that lists the candidates."""
    if named is not None:
        if named not in outputs:
            raise Ambiguous(f"has no numeric output {named!r}; give --output one of {', '.join(outputs)}")
        outputs = {named: outputs[named]}
    tables = {name: table for name, table in outputs.items() if len(table) == rows}
    columns = [name for name in tables if tables[name].shape[1] in _widths(model, labels=True)]
    # Whole numbers under any other name may be ids or counts, unless the model gives nothing else.
    whole = [name for name in columns if model.kind != "values" and _is_whole(name, tables[name], model)]
    labels = _called(whole, {"labels"}) or _called(whole, LABELS) or (whole if len(outputs) == 1 else [])
    scores = _score_names(tables, model, excluded=whole)
    if len(scores) > 1 or (not scores and len(labels) > 1):
        raise _ambiguous(scores or labels)
    if not (scores or labels):
        if columns and len(outputs) > 1:
            raise _ambiguous(list(outputs))
        wanted = f"labels of shape [{rows}] or scores" if model.kind == "classes" else model.kind
        raise Invalid(f"expected {wanted} of shape [{rows}, {model.classes}], got {described(outputs)}")
    if not scores:
        return Reading(output=labels[0], returns="labels")
    if model.kind == "values":
        return Reading(output=scores[0], returns="values")
    reading = Reading(
        output=scores[0],
        returns=returns or _scores_kind(scores[0], tables[scores[0]], model),
        labels=labels[0] if len(labels) == 1 else None,
    )
    if model.kind == "classes" and not _called(scores, PROBABILITIES | OTHER_SCORES):
        # Under another name they may be embeddings that are as wide as the classes.
        best = reading.logits(tables, rows, model).argmax(1)
        could_be_labels = [name for name in columns if np.isin(tables[name], np.arange(model.classes)).all()]
        if others := [name for name in could_be_labels if (tables[name].ravel() != best).any()]:
            raise _ambiguous([*others, *scores])
    return reading


def _numeric(body: bytes, offset: int) -> dict[str, Tensor]:
    outputs = {}
    for entry in orjson.loads(body[:offset])["outputs"]:
        size = codec.parameters(entry).get("binary_data_size")
        raw, offset = body[offset : offset + (size or 0)], offset + (size or 0)
        if entry["datatype"] in ("BOOL", "BF16"):
            entry, raw = _widened(entry, raw)
        while len(entry["shape"]) > 2 and entry["shape"][0] == 1:  # a batch of one
            entry["shape"].pop(0)
            if size is None:
                entry["data"] = np.ravel(entry["data"]).tolist()
        if entry["datatype"] in codec.DTYPES and len(entry["shape"]) <= 2:
            name, outputs[name] = codec.read_tensor(entry, raw)
    return outputs


def _widened(entry: dict[str, Any], raw: bytes) -> tuple[dict[str, Any], bytes]:
    """In a type that the codec reads."""
    if entry["datatype"] == "BOOL":
        return entry | {"datatype": "UINT8", "data": np.array(entry.get("data", []), "u1").tolist()}, raw
    raw = (np.frombuffer(raw, "<u2").astype("<u4") << 16).tobytes()  # BF16 is the upper half of FP32
    return entry | {"datatype": "FP32", "parameters": {"binary_data_size": len(raw)} if raw else {}}, raw


def _table(tensor: Tensor, rows: int) -> Tensor:
    """With a row for each row asked about, where its shape allows."""
    if rows == 1 and tensor.ndim < 2:
        return tensor.reshape(1, -1)
    return tensor.reshape(-1, 1) if tensor.ndim < 2 or tensor.shape == (1, rows) else tensor


def _widths(model: Shape, *, labels: bool) -> list[int]:
    if model.kind != "classes":
        return [model.classes]
    return [1] if labels else [2, 1] if model.classes == 2 else [model.classes]


def _is_whole(name: str, table: Tensor, model: Shape) -> bool:
    """A score of exactly 0 or 1 is whole too, so floats count only if their name or shape rules that out."""
    if table.dtype.kind != "f" or plain_name(name) in ONLY_LABELS:
        return True
    return table.shape[1] not in _widths(model, labels=False) and bool((table == table.round()).all())


def _score_names(tables: Outputs, model: Shape, excluded: Collection[str]) -> list[str]:
    """The likeliest outputs of scores or values."""
    for width in _widths(model, labels=False):
        names = [name for name in tables if tables[name].shape[1] == width and name not in excluded]
        if names := [name for name in names if tables[name].dtype.kind == "f" or model.kind == "values"]:
            # A lone column beside labels may be the confidence in each label.
            if width < model.classes and _called(list(excluded), LABELS):
                return []
            return _called(names, PROBABILITIES) or _called(names, OTHER_SCORES) or names
    return []


def _scores_kind(name: str, table: Tensor, model: Shape) -> Scores:
    """Log-probabilities of all the classes are logits too."""
    if plain_name(name) in LOGITS or not (table.min() >= 0 and table.max() <= 1):
        return "log-probs" if plain_name(name) == "log_probs" else "logits"
    alone = model.kind == "labels" or table.shape[1] == 1
    sums_to_one = np.abs(table.sum(1, dtype=np.float64) - 1).max() <= TOLERANCE
    return "probs" if alone or sums_to_one or plain_name(name) in PROBABILITIES else "logits"


def _logits_of_labels(table: Tensor, model: Shape) -> Floats:
    count = 2 if model.kind == "labels" else model.classes
    if not (table.min() >= 0 and table.max() < count and (table % 1 == 0).all()):
        raise Invalid(f"it has a label that is not a whole number from 0 to {count - 1}")
    if model.kind == "labels":
        return np.where(table == 1, np.float32(CERTAIN), np.float32(-CERTAIN))
    return np.where(table == np.arange(count), np.float32(0), np.float32(-CERTAIN))


def _called(names: list[str], wanted: Collection[str]) -> list[str]:
    return [name for name in names if plain_name(name) in wanted]


def _ambiguous(names: list[str]) -> Ambiguous:
    return Ambiguous(
        f"has several outputs that could be the answer; choose with --output: {', '.join(names)}"
    )
