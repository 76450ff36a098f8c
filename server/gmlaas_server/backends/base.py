"""What a backend is."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from gmlaas_server.batching import BATCH_SIZE, size_of
from gmlaas_server.inference.predictor import Predictor
from gmlaas_server.metering.admission import Result, Threads
from gmlaas_shared.card import Card
from gmlaas_shared.query import Floats, Query


class Backend(ABC):
    """A model as the service sees it: a card, and logits for queries that meet the card and are paid for."""

    # Its data and network, for defenses to read. That of an upstream has no weights.
    predictor: Predictor

    def __init__(self, card: Card) -> None:
        self.card = card  # all that it can do, which the server's settings may narrow
        self.threads = Threads()

    @abstractmethod
    async def logits(self, query: Query, key_id: str, *, alone: bool) -> Floats:
        """Of shape [rows, outputs]. If it raises, the request is refunded.

        `alone` asks for the same result to the last bit every time; a shared pass may round otherwise.
        """

    def open(self, secret: bytes) -> None:  # noqa: B027
        """Get ready to serve, once the defenses are attached. It may be called again."""

    async def close(self) -> None:  # noqa: B027
        """Let go of any connections."""

    def is_quick(self, query: Query) -> bool:
        """Whether work on this query may run in the event loop."""
        return size_of(query) <= BATCH_SIZE

    async def run(self, query: Query, key_id: str, work: Callable[[], Result]) -> Result:
        """Do work on a query, a defense's too: at once if it is quick, else in the key's turn in a thread."""
        return work() if self.is_quick(query) else await self.threads.run(key_id, work)
