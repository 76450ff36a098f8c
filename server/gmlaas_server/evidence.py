"""What defenses hand to the metering script, and what an operator reads back. See also `evidence.lua`."""

import base64
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gmlaas_shared.suspicion import Action, Reason, Suspicion

MAX_ITEMS = 512  # of one request
STEPS, LOWEST = 2048, -16  # a log e-value travels as 16 bits
USUAL, FIRST_SIGNAL = ord("-"), ord("a")  # an item's letter in a key's history
MEMORY = 32768  # fingerprints per key and model; when it is full, it starts again
PATIENCE = 20  # half of the stake goes on runs of strange items that begin within this many
CONSTANTS = f"local STEPS, LOWEST, MEMORY, PATIENCE = {STEPS}, {LOWEST}, {MEMORY}, {PATIENCE}\n"


@dataclass(frozen=True)
class Watch:
    """How a model's evidence is judged."""

    false_alarm: float  # a key is flagged when its evidence reaches 1 / false_alarm
    action: Action
    throttle_rate: float  # queries per second
    signals: tuple[str, ...]  # each completes "items with ..."
    bets: int = 1  # e-values per item. Each is multiplied up apart, and the evidence is their mean.

    def header(self, scope: str) -> bytes:
        """Goes before a request's items. `scope` names the model in the store."""
        parts = scope, 1 / self.false_alarm, self.action, self.throttle_rate, self.bets
        return " ".join(map(str, parts)).encode() + b"\n"

    def suspicion(self, key_id: str, model: str, standing: str) -> Suspicion:
        flagged_at, _, items, history, *numbers = standing.split()
        wealths, runs = np.array(numbers, float).reshape(-1, 2).T
        recent = history[-max(1, round(runs[wealths.argmax()])) :]
        counts = [recent.count(chr(FIRST_SIGNAL + index)) for index in range(len(self.signals))]
        found, when = sorted(zip(counts, self.signals, strict=True), reverse=True), float(flagged_at)
        reasons = [Reason(signal=signal, items=count) for count, signal in found if count]
        causes = "; ".join(f"{reason.items} with {reason.signal}" for reason in reasons)
        unusual = sum(reason.items for reason in reasons)
        return Suspicion(
            key_id=key_id,
            model=model,
            action=self.action,
            level=1 if when else min(1, math.log1p(wealths.mean()) / math.log1p(1 / self.false_alarm)),
            flagged=bool(when),
            flagged_at=when or None,
            items=int(items),
            recent_items=len(recent),
            reasons=reasons,
            why=causes and f"{unusual} of the last {len(recent)} new items were unlike real ones: {causes}",
        )


class Evidence(NamedTuple):
    """About one request."""

    items: bytes = b""  # from `pack`; at most MAX_ITEMS, each once
    outliers: NDArray[np.bool_] | None = None  # rows of the answer, passed on in the Context


def item_size(bets: int) -> int:
    return 8 + 2 * bets


def pack(fingerprints: NDArray[np.uint64], log_e: NDArray[np.float64], signals: NDArray[np.int64]) -> bytes:
    """Per item: its letter, 48 bits of fingerprint, and its log e-values, [bets, items], rounded down."""
    log_e = np.atleast_2d(log_e)
    letters = np.where(log_e.max(0) > 0, signals + FIRST_SIGNAL, USUAL).astype(np.uint64)
    words = np.empty((len(letters), item_size(len(log_e)) // 2), "<u2")
    words[:, :4] = (fingerprints >> 16 << 16 | letters).astype("<u8").view("<u2").reshape(-1, 4)
    words[:, 4:] = np.minimum(np.maximum(log_e.T - LOWEST, 0) * STEPS, 2**16 - 1)
    return words.tobytes()


def unpack(items: bytes, bets: int) -> tuple[NDArray[np.uint64], NDArray[np.float64]]:
    """Fingerprints and log e-values, as the script reads them."""
    fields = np.frombuffer(items, [("print", "<u8"), ("levels", "<u2", (bets,))])
    return fields["print"] >> 16, fields["levels"].T / STEPS + LOWEST


class Shelf(NamedTuple):
    """A defense's records of each key."""

    limit: int  # bytes per key, in base64; records that no longer fit are dropped
    recalled: bool = False  # whether `filter` reads them, and so whether clearing a key forgets them

    @classmethod
    def of(cls, records: int, size: int, recalled: bool = False) -> "Shelf":
        """Room for so many records of `size` bytes."""
        return cls(records * len(base64.b64encode(bytes(size))), recalled)
