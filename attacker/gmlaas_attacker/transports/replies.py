"""What a server's card and answers must be like before an attack sees them."""

from collections.abc import Mapping

import numpy as np

from gmlaas_shared.card import Card
from gmlaas_shared.errors import Invalid
from gmlaas_shared.protocol.codec import Tensor
from gmlaas_shared.query import Answer

# Attacks size their tensors by the card, so a false one could exhaust memory.
MAX_FEATURES, MAX_CLASSES, MAX_WEIGHTS = 2**16, 1000, 2**24
MAX_VALUE = 1e15  # its square is still a float32


def check_card(card: Card) -> None:
    limits, (low, high) = card.limits, card.feature_range
    for what, size, limit in [
        ("features", card.features, MAX_FEATURES),
        ("classes", card.classes, 2 if card.task == "link" else MAX_CLASSES),
        ("features times classes", card.features * card.classes, MAX_WEIGHTS),
        ("characters in its name", len(card.name), 255),
    ]:
        if size > limit:
            raise Invalid(f"{size:,} {what}, where the client's limit is {limit:,}")
    if not -MAX_VALUE <= low <= high <= MAX_VALUE:
        raise Invalid(f"its feature range, {low:g} to {high:g}, must rise and stay within {MAX_VALUE:g}")
    amounts = [card.hosted_nodes, *limits.model_dump(exclude_none=True).values()]
    if not (limits.max_magnitude and all(0 <= amount < 2**63 for amount in amounts)):
        raise Invalid("a limit on its card is negative or absurd")


def answer_of(outputs: Mapping[str, Tensor], rows: int, classes: int, scored: bool | None) -> Answer:
    """From `labels`, or scores as `probs`. `scored` says whether there must be scores, if that is known."""
    probs = None
    if (scores := outputs.get("probs")) is not None and scored is not False:
        fits = scores.shape == (rows, classes) and scores.dtype.kind == "f"
        probs = _probabilities(scores) if fits else None
    labels = outputs.get("labels", None if probs is None else probs.argmax(1))
    if labels is None or labels.shape not in [(rows,), (rows, 1)] or (scored and probs is None):
        given = {name: f"{tensor.dtype}{list(tensor.shape)}" for name, tensor in outputs.items()}
        wanted = f"labels of shape [{rows}] {'and' if scored else 'or'} scores of shape [{rows}, {classes}]"
        raise Invalid(f"expected {wanted}, got {given}")
    if not (labels.min() >= 0 and labels.max() < classes and (labels % 1 == 0).all()):
        raise Invalid(f"it has a label that is not a whole number from 0 to {classes - 1}")
    return Answer(labels.ravel().astype(np.int64), probs)


@np.errstate(all="ignore")  # the result is checked
def _probabilities(scores: Tensor) -> Tensor:
    """From probabilities, log-probabilities or logits."""
    if not (scores.min() >= 0 and np.abs(scores.sum(1) - 1).max() <= 0.02):
        scores = np.exp(scores - scores.max(1, keepdims=True))
        scores /= scores.sum(1, keepdims=True)
    if not np.isfinite(scores).all():
        raise Invalid("its scores are not finite")
    return scores.astype(np.float32)
