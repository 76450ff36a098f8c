"""The HTTP transport: the Open Inference Protocol, spoken to gmlaas or to any server that has it."""

from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from pydantic import ValidationError

from gmlaas_attacker.oracle import Cost, with_limits
from gmlaas_attacker.transports.connection import Connection, Reply
from gmlaas_attacker.transports.foreign_outputs import Ambiguous, chosen_outputs, numeric_outputs
from gmlaas_attacker.transports.replies import check_card
from gmlaas_shared.card import Card, Limits, Usage
from gmlaas_shared.errors import BadSetting, Invalid, NotFound, Refusal, Unsupported, one_line
from gmlaas_shared.outputs import output_kind
from gmlaas_shared.protocol import codec
from gmlaas_shared.query import Answer, Query

# A server with no card states no limits, so requests stay modest.
PLAIN_LIMITS = Limits(max_rows=1000, max_nodes=1000, max_edges=100_000, max_body_bytes=4 * 2**20)
JSON_GROWTH = 4  # a float32 takes up to 16 characters as text
BYTES_PER_SCORE = 64  # of an answer, at most: room for indented JSON


@dataclass(frozen=True)
class Hints:
    """What the user says about a model whose server publishes no card."""

    classes: int | None = None
    feature_range: tuple[float, float] | None = None
    features: int | None = None
    output: str | None = None  # the name of the one that holds the labels or scores


NO_HINTS = Hints()


class HttpTransport:
    def __init__(self, connection: Connection, model: str | None = None, hints: Hints = NO_HINTS) -> None:
        self._connection, self._output = connection, hints.output
        try:
            self._binary = "binary_tensor_data" in (connection.json("GET", "/v2").get("extensions") or [])
            cards = self._cards()
            self._metered = cards is not None
            card = self._plain_card(model, hints) if cards is None else self._choose(cards, model)
            check_card(card)
        except ValidationError as error:
            raise BadSetting(f"cannot describe the model at {connection.url}: {one_line(error)}") from None
        except (Invalid, Unsupported) as error:
            raise connection.fault(f"has a model that cannot be attacked: {error}") from None
        except (AttributeError, LookupError, TypeError):
            raise connection.fault("does not speak the Open Inference Protocol") from None
        if not self._binary:
            card = with_limits(card, max_body_bytes=card.limits.max_body_bytes // JSON_GROWTH)
        self.card: Card = card
        self._kind = output_kind(card)
        self._gives_probs = card.output == "probs" if self._metered else None  # else as the first answer does

    def usage(self) -> Usage | None:
        if not self._metered:
            return None
        try:
            usage = Usage.model_validate(self._connection.json("GET", "/v1/usage", patient=True))
        except ValidationError as error:
            raise self._connection.fault(f"sent a malformed usage: {one_line(error)}") from None
        if not all(0 <= count < 2**63 for count in (usage.queries, usage.remaining or 0)):
            raise self._connection.fault("sent a malformed usage: a count is negative or absurd")
        return usage

    def send(self, query: Query, idempotency_key: str) -> tuple[Answer, Cost]:
        # Other servers have no optional inputs, so a graph always comes with its edges.
        tensors = query.completed(self.card).arrays() | (
            {} if query.x is None else {"edge_index": query.edges}
        )
        head = {"parameters": {"binary_data_output": True}} if self._binary else {}
        body, headers = codec.encode(head, "inputs", tensors, tensors if self._binary else ())
        reply, cost = self._connection.exchange(
            "POST",
            f"/v2/models/{quote(self.card.name, safe='')}/infer",
            body,
            headers | {"idempotency-key": idempotency_key},
            patient=True,
            room=BYTES_PER_SCORE * query.rows * (self.card.classes + 1),
        )
        try:
            outputs = self._outputs(reply, query.rows)
            answer = self._kind.received(outputs, query.rows, self.card.classes, self._gives_probs)
        except Ambiguous as error:  # not a ServerError, since resuming as it is cannot help
            raise Ambiguous(str(self._connection.fault(str(error)))) from None
        except Refusal as error:
            raise self._connection.fault(f"sent a malformed answer: {error}") from None
        self._gives_probs = answer.probs is not None
        return answer, cost

    def _outputs(self, reply: Reply, rows: int) -> dict[str, codec.Tensor]:
        header_length = reply.headers.get(codec.HEADER_LENGTH)
        if self._metered:
            return codec.decode(reply.body, header_length, "outputs")[1]
        outputs = numeric_outputs(reply.body, header_length)
        return chosen_outputs(outputs, rows, self.card.classes, self._output)

    def _cards(self) -> list[Card] | None:
        try:
            listed = self._connection.json("GET", "/v1/models")["models"]
            # KServe has a /v1/models of its own.
            return [Card.model_validate(card) for card in listed if "limits" in dict(card)] or None
        except ValidationError as error:
            raise self._connection.fault(f"sent a malformed card: {one_line(error)}") from None
        except (NotFound, LookupError, TypeError, ValueError):
            return None

    def _choose(self, cards: list[Card], model: str | None) -> Card:
        matches = [card for card in cards if model in (None, card.name)]
        if len(matches) != 1:
            problem = f"no model named {model!r}" if model and not matches else "several models"
            names = ", ".join(card.name for card in cards)
            raise self._connection.fault(f"has {problem}; choose with --model: {names}")
        return matches[0]

    def _plain_card(self, model: str | None, hints: Hints) -> Card:
        needed = {"--model": model, "--classes": hints.classes, "--feature-range": hints.feature_range}
        if missing := [flag for flag, value in needed.items() if value is None]:
            raise BadSetting(f"{self._connection.url} publishes no card, so give {' and '.join(missing)}")
        metadata = self._connection.json("GET", f"/v2/models/{quote(str(model), safe='')}")
        inputs = {entry["name"]: entry["shape"] for entry in metadata.get("inputs") or []}
        listed = metadata.get("outputs") or []
        outputs = {entry["datatype"][:2] for entry in listed if hints.output in (None, entry.get("name"))}
        features = hints.features or inputs.get("x", [-1])[-1]
        if features < 1:
            raise BadSetting(f"the metadata of {model} gives no width for input x, so give --features")
        described: dict[str, Any] = {
            "name": model,
            "task": "link" if "pairs" in inputs else "graph" if "batch" in inputs else "node",
            "features": features,
            "feature_range": hints.feature_range,
            "classes": hints.classes,
            "output": "probs" if "FP" in outputs else "labels",
        }
        return Card(**described, limits=PLAIN_LIMITS)
