"""What a tracing defense is: it marks each key's answers, keeps those items, and tests a suspect on them."""

import hmac
import time
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar, NamedTuple

from pydantic import Field, PositiveInt

from gmlaas_server.defenses.base import Context, Defense, State
from gmlaas_server.inference.predictor import Predictor
from gmlaas_server.metering.items import Item, record_of
from gmlaas_server.metering.kept import Additions, Sample
from gmlaas_shared.query import Floats, Query

DAY = 24 * 3600


class Mark(NamedTuple):
    """A row to keep. The test is only valid if neither `id` nor the length of `note` tells its coin."""

    id: int  # a secret hash below `NO_CEILING`. Rows that share a coin share it, and only the first is kept.
    row: int
    note: bytes  # what the test needs to know


class Probed(NamedTuple):
    """Some of a key's items, and what the suspect said."""

    items: Sequence[Item]
    # [items, outputs], in the victim's order of classes. As logits; where only labels are known, 1 or -1.
    scores: Floats


class Finding(NamedTuple):
    """About one key."""

    uncorrected_p: float
    counts: dict[str, int]
    words: str  # the counts for a reader, after "The suspect"


class Findings(NamedTuple):
    by_key: dict[str, Finding]
    pooled_p: float  # of "it learned from none of these keys"


class Tracer(Defense, frozen=True):
    traces = True
    needs = "data"
    judges_keys = False
    filters_last = True
    lies: ClassVar = False  # the few answers that it changes are there to trace a surrogate, not to spoil it
    adjustable: ClassVar = frozenset({"max_bytes", "keep_days"})
    explanation: ClassVar[str]  # of its marks and its test, for the page of evidence
    items_to_ask: ClassVar[int] = 500  # of each key, by default

    max_bytes: PositiveInt = Field(default=2_000_000, description="Of kept items per key, at most.")
    keep_days: float = Field(default=180, gt=0, le=36_500, description="After which a kept item is deleted.")

    _hops: int

    def attach(self, victim: Predictor, state: State) -> None:
        self._hops = hops_of(victim)

    def mark(self, query: Query, logits: Floats, context: Context) -> list[Mark]:
        """Change `logits` in place, and return the rows to keep."""
        raise NotImplementedError

    @staticmethod
    def rank(item: Item) -> float:
        """A suspect is asked the lowest first. It must not depend on the item's coin."""
        raise NotImplementedError

    @staticmethod
    def test(probed: Mapping[str, Probed], keys: int, victim: Callable[[Sequence[Item]], Floats]) -> Findings:
        """Test a suspect against each key, of `keys` in all. `victim` gives the true logits."""
        raise NotImplementedError

    def filter(self, query: Query, logits: Floats, context: Context) -> Floats:
        self.mark(query, logits, context)
        return logits

    def sample(self, query: Query, key_id: str, scope: str, name: str) -> Sample:
        return Sample.of(key_id, scope, name, query.x is None, self.max_bytes, self.keep_days * DAY)

    def additions(self, query: Query, marks: Sequence[Mark], limit: int) -> Additions:
        """The records of as many marks as could ever stay in a sample of `limit` bytes."""
        additions, size, now = Additions(), 0, time.time()
        for mark in sorted(marks):
            if mark.id in additions.records:
                continue
            if size > limit:
                additions.ceiling = mark.id
                break
            additions.records[mark.id] = record = record_of(query, mark.row, self._hops, mark.note, now)
            size += len(record)
        return additions


def hops_of(victim: Predictor) -> int:
    """How far a row's answer reaches: one hop for each layer, and one more for the outer nodes' degrees."""
    return victim.network.spec.layers + 1


def key_secret(context: Context, purpose: str) -> bytes:
    """It follows the key's id, which stays when the key is rotated."""
    return hmac.digest(context.secret, f"{purpose} {context.key_id}".encode(), "sha256")
