"""Per-key watermarking. `gmlaas verify` reads the records."""

import hmac
import zlib
from dataclasses import replace
from typing import ClassVar, NamedTuple, Self

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from pydantic import Field, PositiveInt, PrivateAttr

from gmlaas_server.defense_parts.excerpts import excerpts
from gmlaas_server.defenses.base import Context, Defense, State
from gmlaas_server.evidence import Shelf
from gmlaas_server.inference.predictor import Predictor
from gmlaas_shared.query import Floats, Ints, Query

Draws = NDArray[np.float64]  # [items, 4]: whether it is sampled, whether it is marked, and two for its label

MARKED_SHARE = 1 / 4  # of the sampled items; the others are controls


class Sample(NamedTuple):
    """A stored item: a mark, or a control, which was answered truthfully."""

    draws: Draws  # its own four
    query: Query  # whose first row it is

    def to_bytes(self) -> bytes:
        # The draws stay uncompressed, so that what fits the shelf cannot depend on which items are marked.
        arrays = {name: np.ascontiguousarray(array) for name, array in self.query.arrays().items()}
        return self.draws.astype("<f8").tobytes() + zlib.compress(safetensors.numpy.save(arrays), 1)

    @classmethod
    def from_bytes(cls, record: bytes) -> Self:
        arrays = safetensors.numpy.load(zlib.decompress(record[32:]))
        return cls(np.frombuffer(record, "<f8", 4), Query(**arrays))


def marked(draws: Draws) -> NDArray[np.bool_]:
    return draws[:, 1] < MARKED_SHARE


def wrong_labels(draws: Draws, logits: Floats) -> Ints:
    """Uniform over the classes but the top one, and mostly the same whichever that is."""
    classes = logits.shape[1]
    first = (draws[:, 2] * classes).astype(np.int64)
    second = (first + 1 + (draws[:, 3] * (classes - 1)).astype(np.int64)) % classes
    return np.asarray(np.where(first == logits.argmax(1), second, first))


class Dawn(Defense, frozen=True):
    """DAWN-style marks (Szyller et al. 2021): an HMAC picks a share `rate` of items for a keyed wrong label.

    Differences: the HMAC also covers the API key, so keys that send the same items get different marks; it
    reads raw features, with no mapping that would make near-duplicates agree; two classes swap scores; and
    three unaltered controls are stored per mark, against which a suspect is tested.
    """

    summary = "gives each key a few wrong labels of its own, by which a surrogate is traced to it"
    needs = "weights"  # only for the network's depth
    judges_keys = False
    filters_last = True
    lies: ClassVar = False  # its few false answers are there to trace a surrogate, not to spoil it

    rate: float = Field(default=0.005, gt=0, le=MARKED_SHARE, description="The share of items marked.")
    max_bytes: PositiveInt = Field(default=32 * 2**20, description="Of stored items per key, at most.")

    _hops: int = PrivateAttr()

    def attach(self, victim: Predictor, state: State) -> None:
        self._hops = victim.network.spec.layers + 1  # one more for the outer nodes' degrees

    def shelf(self) -> Shelf:
        return Shelf(self.max_bytes)

    def records(self, query: Query, context: Context) -> list[bytes]:
        rows, draws = self._sample(query, context)
        if not len(rows):
            return []
        _, firsts = np.unique(draws[:, 0], return_index=True)  # an item may fill many rows
        records, size = [], 0
        for own, excerpt in zip(draws[firsts], excerpts(query, rows[firsts], self._hops), strict=True):
            records.append(Sample(own, excerpt).to_bytes())
            if (size := size + len(records[-1])) > self.max_bytes:
                break
        return records

    def filter(self, query: Query, logits: Floats, context: Context) -> Floats:
        rows, draws = self._sample(query, context)
        rows, draws = rows[marked(draws)], draws[marked(draws)]
        top, wrong = logits[rows].argmax(1), wrong_labels(draws, logits[rows])
        logits[rows, top], logits[rows, wrong] = logits[rows, wrong], logits[rows, top]
        return logits

    def _sample(self, query: Query, context: Context) -> tuple[Ints, Draws]:
        secret = hmac.digest(context.secret, f"dawn {context.key_id}".encode(), "sha256")
        draws = replace(context, secret=secret).draws(query)
        rows = np.flatnonzero(draws[:, 0] < self.rate / MARKED_SHARE)
        return rows, draws[rows]
