"""Finding the answer among the outputs of somebody else's server."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress

import numpy as np
import orjson

from gmlaas_shared.errors import Invalid
from gmlaas_shared.protocol import codec
from gmlaas_shared.protocol.codec import Tensor

# The protocol's numeric types that the codec lacks: how each is stored, and the type that it is read as.
NARROW = {
    "FP16": ("<f2", "FP32"),
    **{f"INT{8 * size}": (f"<i{size}", "INT64") for size in (1, 2)},
    **{f"UINT{8 * size}": (f"<u{size}", "INT64") for size in (1, 2, 4, 8)},
}
LABELS = {"labels", "label", "class", "classes", "class_id", "class_ids", "prediction", "predictions"}
PROBABILITIES = {"probs", "prob", "probabilities", "probability", "proba", "softmax"}
OTHER_SCORES = {"logits", "log_probs", "log_softmax", "scores"}


class Ambiguous(Invalid):
    """The user has to name the output."""


def numeric_outputs(body: bytes, header_length: str | None) -> dict[str, Tensor]:
    """The outputs that could be labels or scores. Text and arrays of over two dimensions are passed over."""
    # A malformed message is left as it is, and the codec names the fault.
    with suppress(ValueError, TypeError, LookupError, AttributeError, RecursionError):
        body, header_length = _simplified(body, header_length)
    return codec.decode(body, header_length, "outputs")[1]


def chosen_outputs(
    outputs: Mapping[str, Tensor], rows: int, classes: int, named: str | None
) -> dict[str, Tensor]:
    """The answer's outputs as `labels` and `probs`, or all of them if none could be either."""
    if named is not None:
        if named not in outputs:
            raise Ambiguous(f"has no numeric output {named!r}; give --output one of {', '.join(outputs)}")
        outputs = {named: outputs[named]}
    columns = [name for name, tensor in outputs.items() if tensor.shape in [(rows,), (rows, 1)]]
    # A column under any other name may be ids or counts, unless the model gives nothing else.
    labels = [name for name in columns if name == "labels"] or [
        name
        for name in columns
        if outputs[name].dtype.kind == "i" and (len(outputs) == 1 or _plain(name) in LABELS)
    ]
    scores = [
        name for name, each in outputs.items() if each.shape == (rows, classes) and each.dtype.kind == "f"
    ]
    scores = _called(scores, PROBABILITIES) or _called(scores, OTHER_SCORES) or scores
    if len(scores) > 1:
        raise _ambiguous(scores)
    if not scores and (len(labels) > 1 or (not labels and len(outputs) > 1 and columns)):
        raise _ambiguous(labels or list(outputs))
    if scores and not _called(scores, PROBABILITIES | OTHER_SCORES):
        # Under another name they may be embeddings that are as wide as the classes.
        best = outputs[scores[0]].argmax(1)
        could_be_labels = [name for name in columns if np.isin(outputs[name], np.arange(classes)).all()]
        if others := [name for name in could_be_labels if (outputs[name].ravel() != best).any()]:
            raise _ambiguous([*others, *scores])
    chosen = {"labels": outputs[labels[0]]} if len(labels) == 1 else {}
    if scores:
        chosen["probs"] = outputs[scores[0]]
    return chosen or dict(outputs)


def _simplified(body: bytes, header_length: str | None) -> tuple[bytes, str]:
    """The same message with only the outputs and types that the codec reads."""
    offset = int(header_length or len(body))
    entries, blobs = [], []
    for entry in orjson.loads(body[:offset])["outputs"]:
        size = (entry.get("parameters") or {}).get("binary_data_size")
        blob, offset = body[offset : offset + (size or 0)], offset + (size or 0)
        if entry["datatype"] in NARROW:
            stored, entry["datatype"] = NARROW[entry["datatype"]]
            if size is not None:
                blob = np.frombuffer(blob, stored).astype(codec.DTYPES[entry["datatype"]]).tobytes()
                entry["parameters"]["binary_data_size"] = len(blob)
        if entry["datatype"] in codec.DTYPES and len(entry["shape"]) <= 2:
            entries.append(entry)
            blobs.append(blob)
    if not entries:
        raise ValueError("no output is numeric")
    head = orjson.dumps({"outputs": entries})
    return b"".join([head, *blobs, body[offset:]]), str(len(head))


def _plain(name: str) -> str:
    """Without the position that Triton or TensorFlow append, as in `logits__0`."""
    return re.sub(r"(__|:)\d+$", "", name.lower())


def _called(names: list[str], wanted: Collection[str]) -> list[str]:
    return [name for name in names if _plain(name) in wanted]


def _ambiguous(names: list[str]) -> Ambiguous:
    return Ambiguous(
        f"has several outputs that could be the answer; choose with --output: {', '.join(names)}"
    )
