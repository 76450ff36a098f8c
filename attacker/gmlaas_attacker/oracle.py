"""An attack's only way to the victim, and the transport underneath it."""

from typing import Protocol

from gmlaas_shared.card import Card, Usage
from gmlaas_shared.protocol.connection import Cost as Cost
from gmlaas_shared.query import Answer, Query


class ShutOut(Exception):
    """Ends an attack that will get no more answers, and has none left to learn from."""


class Oracle(Protocol):
    @property
    def card(self) -> Card: ...

    def ask(self, query: Query) -> Answer:
        """One row per query paid. A query past the card's limits is split where no edge crosses.

        If the server shuts the attack out in mid-round, the rest of that round gets marked guesses.
        """


class Transport(Protocol):
    """HTTP, or the service itself without a socket."""

    @property
    def card(self) -> Card: ...

    def usage(self) -> Usage | None:
        """The server's count for this key, where it keeps one."""

    def send(self, query: Query, idempotency_key: str) -> tuple[Answer, Cost]: ...


def with_limits(card: Card, **changes: int) -> Card:
    """The card as a transport shows it, where its own limits differ from the server's."""
    return card.model_copy(update={"limits": card.limits.model_copy(update=changes)})


def idempotency_key_of(run_id: str, number: int) -> str:
    return f"{run_id}-{number}"


def request_number(idempotency_key: str) -> int:
    return int(idempotency_key.rpartition("-")[2])
