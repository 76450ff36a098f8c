"""The HTTP transport: the Open Inference Protocol, spoken to gmlaas or to any server that has it."""

from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

import numpy as np
from pydantic import ValidationError
from scipy.special import softmax

from gmlaas_attacker.connection import PATIENCE_SECONDS, Connection
from gmlaas_attacker.oracle import Cost
from gmlaas_shared import codec
from gmlaas_shared.card import Card, Limits, Usage
from gmlaas_shared.errors import GmlaasError, Invalid, NotFound, ServerError, one_line
from gmlaas_shared.query import Answer, Query

# A server with no card states no limits, so requests stay modest.
PLAIN_LIMITS = Limits(max_rows=1000, max_nodes=1000, max_edges=100_000, max_body_bytes=4 * 2**20)
JSON_GROWTH = 4  # a float32 takes up to 16 characters as text


@dataclass(frozen=True)
class Hints:
    """What the user says about a model whose server publishes no card."""

    classes: int | None = None
    feature_range: tuple[float, float] | None = None
    features: int | None = None


NO_HINTS = Hints()


class HttpTransport:
    def __init__(self, connection: Connection, model: str | None = None, hints: Hints = NO_HINTS) -> None:
        self._connection = connection
        try:
            self._binary = "binary_tensor_data" in (connection.json("GET", "/v2").get("extensions") or [])
            cards = self._cards()
            self._metered = cards is not None
            card = self._plain_card(model, hints) if cards is None else _choose(cards, model)
        except ValidationError as error:
            raise GmlaasError(f"cannot describe the model at {connection.url}: {one_line(error)}") from None
        except (AttributeError, LookupError, TypeError):
            raise ServerError(f"{connection.url} does not speak the Open Inference Protocol") from None
        if not self._binary:
            limits = card.limits.model_copy(
                update={"max_body_bytes": card.limits.max_body_bytes // JSON_GROWTH}
            )
            card = card.model_copy(update={"limits": limits})
        self.card: Card = card

    def usage(self) -> Usage | None:
        if not self._metered:
            return None
        try:
            return Usage.model_validate(self._connection.json("GET", "/v1/usage", patience=PATIENCE_SECONDS))
        except ValidationError as error:
            raise ServerError(f"{self._connection.url} sent a malformed usage: {one_line(error)}") from None

    def send(self, query: Query, idempotency_key: str) -> tuple[Answer, Cost]:
        # Other servers have no optional inputs, so a graph always comes with its edges.
        tensors = query.arrays() | ({} if query.x is None else {"edge_index": query.edges})
        head = {"parameters": {"binary_data_output": True}} if self._binary else {}
        body, headers = codec.encode(head, "inputs", tensors, tensors if self._binary else ())
        reply, reply_headers, cost = self._connection.exchange(
            "POST",
            f"/v2/models/{quote(self.card.name, safe='')}/infer",
            body,
            headers | {"idempotency-key": idempotency_key},
            patience=PATIENCE_SECONDS,
        )
        try:
            _, outputs = codec.decode(reply, reply_headers.get(codec.HEADER_LENGTH), "outputs")
            return _answer(outputs, query.rows, self.card.classes), cost
        except Invalid as error:
            raise ServerError(f"{self._connection.url} sent a malformed answer: {error}") from None

    def _cards(self) -> list[Card] | None:
        try:
            return [
                Card.model_validate(card) for card in self._connection.json("GET", "/v1/models")["models"]
            ]
        except (NotFound, ValidationError, LookupError, TypeError):  # KServe has a /v1/models of its own
            return None

    def _plain_card(self, model: str | None, hints: Hints) -> Card:
        needed = {"--model": model, "--classes": hints.classes, "--feature-range": hints.feature_range}
        if missing := [flag for flag, value in needed.items() if value is None]:
            raise GmlaasError(f"{self._connection.url} publishes no card, so give {' and '.join(missing)}")
        metadata = self._connection.json("GET", f"/v2/models/{quote(str(model), safe='')}")
        inputs = {entry["name"]: entry["shape"] for entry in metadata.get("inputs") or []}
        outputs = {entry["datatype"][:2] for entry in metadata.get("outputs") or []}
        features = hints.features or inputs.get("x", [-1])[-1]
        if features < 1:
            raise GmlaasError(f"the metadata of {model} gives no width for input x, so give --features")
        described: dict[str, Any] = {
            "name": model,
            "task": "link" if "pairs" in inputs else "graph" if "batch" in inputs else "node",
            "features": features,
            "feature_range": hints.feature_range,
            "classes": hints.classes,
            "output": "probs" if "FP" in outputs else "labels",
        }
        return Card(**described, limits=PLAIN_LIMITS)


def _choose(cards: list[Card], model: str | None) -> Card:
    matches = [card for card in cards if model in (None, card.name)]
    if len(matches) != 1:
        problem = f"no model named {model!r}" if model else "several models"
        raise GmlaasError(
            f"the server has {problem}; choose with --model: {', '.join(c.name for c in cards)}"
        )
    return matches[0]


def _answer(outputs: dict[str, codec.Tensor], rows: int, classes: int) -> Answer:
    """Labels, or scores under any name: probabilities, log-probabilities or logits."""
    labels = outputs.get("labels")
    scores = [t for t in outputs.values() if t.shape == (rows, classes) and t.dtype.kind == "f"]
    probs = None
    if scores:
        probs = outputs["probs"] if any(t is outputs.get("probs") for t in scores) else scores[0]
        if (probs < 0).any() or not np.allclose(probs.sum(1), 1, atol=0.02):
            probs = softmax(probs, axis=1)
        if not np.isfinite(probs).all():
            raise Invalid("its scores are not finite")
        probs = probs.astype(np.float32)
        labels = probs.argmax(1) if labels is None else labels
    if labels is None or labels.size != rows:
        shapes = {name: list(tensor.shape) for name, tensor in outputs.items()}
        raise Invalid(
            f"expected labels of shape [{rows}] or scores of shape [{rows}, {classes}], got {shapes}"
        )
    if not np.isin(labels, np.arange(classes)).all():
        raise Invalid(f"it has a label outside 0 to {classes - 1}")
    return Answer(labels.ravel().astype(np.int64), probs)
