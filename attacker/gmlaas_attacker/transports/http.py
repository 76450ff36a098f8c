"""The HTTP transport: the Open Inference Protocol, spoken to gmlaas or to any server that has it."""

from typing import Any

from pydantic import ValidationError

from gmlaas_attacker.oracle import with_limits
from gmlaas_attacker.transports.hints import NO_HINTS, Hints, plain_card
from gmlaas_attacker.transports.replies import check_card
from gmlaas_shared.card import Card, Usage
from gmlaas_shared.errors import BadSetting, Invalid, NotFound, Refusal, Unauthorized, Unsupported, one_line
from gmlaas_shared.outputs import output_kind
from gmlaas_shared.protocol import codec
from gmlaas_shared.protocol.connection import Connection, Cost, Reply
from gmlaas_shared.protocol.inputs import Input, own_inputs
from gmlaas_shared.protocol.interface import Interface, model_name, read_metadata, reply_room, takes_binary
from gmlaas_shared.protocol.outputs import Ambiguous, Reading, find_reading, numeric_outputs
from gmlaas_shared.query import INPUTS, Answer, Query

__all__ = ["Hints", "HttpTransport"]

JSON_GROWTH = 4  # a float32 takes up to 16 characters as text


class HttpTransport:
    """`model` is a name, or NAME/versions/N. `hints` count only where the server publishes no card."""

    def __init__(self, connection: Connection, model: str | None = None, hints: Hints = NO_HINTS) -> None:
        self._connection, self._hints = connection, hints
        self._reading: Reading | None = None  # of a server with no card, as its first answer shows
        binary = takes_binary(connection)
        try:
            card, inputs = self._describe(model)
            check_card(card)
        except ValidationError as error:
            raise BadSetting(f"cannot describe the model at {connection.url}: {one_line(error)}") from None
        except (Invalid, Unsupported) as error:
            raise connection.fault(f"has a model that cannot be attacked: {error}") from None
        if not binary:
            card = with_limits(card, max_body_bytes=card.limits.max_body_bytes // JSON_GROWTH)
        self.card: Card = card
        self._kind = output_kind(card)
        self._interface = Interface(model=model or card.name, binary=binary, inputs=inputs)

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
        if query.targets is not None and not self._metered:
            raise Unsupported(f"{self._connection.url} publishes no card, so it cannot be sent targets")
        body, headers = self._interface.request(query.completed(self.card))
        reply, cost = self._connection.exchange(
            "POST",
            self._interface.path,
            body,
            headers | {"idempotency-key": idempotency_key},
            patient=True,
            room=reply_room(query.rows, self.card.classes),
        )
        try:
            return self._answer(reply, query.rows), cost
        except Ambiguous as error:  # not a ServerError, since resuming as it is cannot help
            raise Ambiguous(str(self._connection.fault(str(error)))) from None
        except Refusal as error:
            raise self._connection.fault(f"sent a malformed answer: {error}") from None

    def _answer(self, reply: Reply, rows: int) -> Answer:
        card, hints, header_length = self.card, self._hints, reply.headers.get(codec.HEADER_LENGTH)
        if self._metered:
            outputs = codec.decode(reply.body, header_length, "outputs")[1]
            return self._kind.received(outputs, rows, card.classes, card.output == "probs")
        outputs = numeric_outputs(reply.body, header_length, rows)
        reading = self._reading or find_reading(outputs, rows, card, hints.output, hints.returns)
        logits = reading.logits(outputs, rows, card)
        answer = self._kind.answer(logits, "labels" if reading.returns == "labels" else "probs")
        if reading.labels is not None:  # they may follow a threshold of the owner's
            own = Reading(output=reading.labels, returns="labels").logits(outputs, rows, card)
            answer = Answer(self._kind.answer(own, "labels").labels, answer.probs)
        self._reading = reading
        return answer

    def _describe(self, model: str | None) -> tuple[Card, dict[str, Input]]:
        """The card, and the input that takes each field."""
        connection, hints = self._connection, self._hints
        listed, absence = connection.optional("/v1/models")
        cards = self._cards(listed)
        self._metered = bool(cards)
        if cards:
            card = self._choose(cards, model and model_name(model))
            return card, own_inputs([name for name in INPUTS if name != "batch" or card.task == "graph"])
        if missing := hints.missing(model):
            if isinstance(absence, Unauthorized):
                raise absence
            why = "" if absence is None or isinstance(absence, NotFound) else f" ({absence})"
            raise BadSetting(f"{connection.url} publishes no card{why}, so give {' and '.join(missing)}")
        assert model is not None
        return plain_card(model, read_metadata(connection, model, required=not hints.features), hints)

    def _cards(self, listed: Any) -> list[Card]:
        try:
            # KServe has a /v1/models of its own.
            return [Card.model_validate(card) for card in listed["models"] if "limits" in dict(card)]
        except ValidationError as error:
            raise self._connection.fault(f"sent a malformed card: {one_line(error)}") from None
        except (LookupError, TypeError, ValueError):
            return []

    def _choose(self, cards: list[Card], model: str | None) -> Card:
        matches = [card for card in cards if model in (None, card.name)]
        if len(matches) != 1:
            problem = f"no model named {model!r}" if model and not matches else "several models"
            names = ", ".join(card.name for card in cards)
            raise self._connection.fault(f"has {problem}; choose with --model: {names}")
        return matches[0]
