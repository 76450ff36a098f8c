"""What defenses hand to the metering script, and what an operator reads back. See also `evidence.lua`."""

import base64
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gmlaas_shared.protocol.suspicion import Action, Reason, Suspicion

MAX_ITEMS = 512  # of one request
MAX_FEATURES = 1024  # of one item
PRINTS = 3  # fingerprints of an item. It is a near copy if the key has sent any of them before.
MEMORY = 32768  # fingerprints per key and model; when it is full, it starts again
PATIENCE = 20  # half of the stake goes on runs of strange items that begin within this many
REAL_LOG_E = -1.0  # an item with a log e-value below this looks real
ENOUGH_REAL = 4  # such items, after which a key may edit items as it likes
EDIT_E = 2.5  # the e-value of an edit: a near copy with a feature that the key has never sent
SUSPECTS, SUSPECT_SECONDS = 3, 24 * 3600  # so many other suspect keys, within so long, are an attack
STRICT_ITEMS = 64  # the first of a key, on which the strict bet runs
STRICT_SHARE = 0.95  # of the false alarms, which go to that bet
UNPAID = 128  # added to the letter of a node that is no target. Such nodes have an ordinary bet of their own.
STEPS, LOWEST = 2048, -16  # a log e-value travels as a level of 16 bits
CONSTANTS = f"""local PRINTS, MEMORY, STEPS, LOWEST = {PRINTS}, {MEMORY}, {STEPS}, {LOWEST}
local PATIENCE, ENOUGH_REAL, EDIT_E, UNPAID = {PATIENCE}, {ENOUGH_REAL}, {EDIT_E}, {UNPAID}
local SUSPECTS, SUSPECT_SECONDS, STRICT_ITEMS = {SUSPECTS}, {SUSPECT_SECONDS}, {STRICT_ITEMS}
"""

# An item's letter in a key's history.
REAL, USUAL, EDIT, FIRST_SIGNAL = "-", ".", "+", "a"
# An item as the script reads it. Its features, if any, follow it.
ITEM = np.dtype([("letter", "u1"), ("features", "<u2"), ("levels", "<u2", 2), ("prints", "<u2", (PRINTS, 3))])
FEATURE = np.dtype([("print", "<u2"), ("clear", "u1")])
Structs = NDArray[np.void]
Outliers = NDArray[np.bool_] | None  # which rows of the answer are, if any


@dataclass(frozen=True)
class Watch:
    """How a model's evidence is judged."""

    false_alarm: float  # the share of honest keys ever flagged, at most
    action: Action
    throttle_rate: float  # queries per second
    signals: tuple[str, ...]  # each completes "items with ..."
    across_keys: bool = False  # whether the strict bet counts while the model is under attack

    @property
    def thresholds(self) -> tuple[float, float]:
        """The wealth that flags a key, in the ordinary bet and in the strict one. 0 turns that one off."""
        if not self.across_keys:
            return 1 / self.false_alarm, 0
        return 1 / (self.false_alarm * (1 - STRICT_SHARE)), 1 / (self.false_alarm * STRICT_SHARE)

    def header(self, scope: str) -> bytes:
        """Goes before a request's items. `scope` names the model in the store."""
        parts = scope, *self.thresholds, self.action, self.throttle_rate
        return " ".join(map(str, parts)).encode() + b"\n"

    def suspicion(self, key_id: str, model: str, standing: str) -> Suspicion:
        paid, _, unpaid = standing.partition(" | ")
        flagged_at, _, items, history, wealth, run, *other_bets = paid.split()
        unpaid_wealth = float(unpaid.split()[1]) if unpaid else 0
        recent, when = history[-max(1, round(float(run))) :], float(flagged_at)
        counts = {words: recent.count(chr(ord(FIRST_SIGNAL) + i)) for i, words in enumerate(self.signals)}
        if len(other_bets) > 1:  # as stored in Redis format 1, by a detector whose letters meant other things
            counts = {"signs that an earlier detector found": sum(map(str.islower, recent))}
        counts["new features added to an earlier item"] = recent.count(EDIT)
        found = sorted(counts.items(), key=lambda each: -each[1])
        reasons = [Reason(signal=signal, items=count) for signal, count in found if count]
        causes = "; ".join(f"{reason.items} with {reason.signal}" for reason in reasons)
        unusual = sum(reason.items for reason in reasons)
        why = causes and f"{unusual} of the last {len(recent)} new items were unlike real ones: {causes}"
        if unpaid_wealth > max(1, float(wealth)):
            why = "the nodes that it sent around its targets were unlike real ones"
        level = math.log1p(max(float(wealth), unpaid_wealth)) / math.log1p(self.thresholds[0])
        return Suspicion(
            key_id=key_id,
            model=model,
            action=self.action,
            level=1 if when else min(1, level),
            flagged=bool(when),
            flagged_at=when or None,
            items=int(items),
            recent_items=len(recent),
            reasons=reasons,
            why=why,
        )


class Evidence(NamedTuple):
    """About one request."""

    items: bytes = b""  # from `pack`; at most MAX_ITEMS, and about as many more that are unpaid
    outliers: Outliers = None  # passed on in the Context


def pack(fingerprints: NDArray[np.uint64], log_e: NDArray[np.float64], signals: NDArray[np.int64]) -> bytes:
    """Items that have one fingerprint each, one e-value for both bets, and no features."""
    return item_records(fingerprints[:, None], log_e, signals, log_e).tobytes()


def item_records(
    prints: NDArray[np.uint64],
    log_e: NDArray[np.float64],
    signals: NDArray[np.int64],
    strict_log_e: NDArray[np.float64],
) -> Structs:
    """Of ITEM. The upper 48 bits of a fingerprint count, and the log e-values are rounded down."""
    items = np.zeros(len(log_e), ITEM)
    usual = np.where(log_e < REAL_LOG_E, ord(REAL), ord(USUAL))
    items["letter"] = np.where(log_e > 0, signals + ord(FIRST_SIGNAL), usual)
    levels = (np.array([log_e, strict_log_e]).T - LOWEST) * STEPS
    items["levels"] = np.minimum(np.maximum(levels, 0), 2**16 - 1)
    items["prints"] = np.ascontiguousarray(prints, "<u8")[..., None].view("<u2")[..., 1:]
    return items


def log_e_of(items: Structs) -> NDArray[np.float64]:
    """[2, items]: in the ordinary bet and in the strict one, as the script reads them."""
    return np.asarray(items["levels"].T / STEPS + LOWEST)


def with_features(items: Structs, features: Sequence[Structs]) -> bytes:
    """The items, of which the first few are each followed by up to MAX_FEATURES of FEATURE."""
    if not features:
        return items.tobytes()
    first = items[: len(features)].copy()
    first["features"] = list(map(len, features))
    parts = [item.tobytes() + own.tobytes() for item, own in zip(first, features, strict=True)]
    return b"".join(parts) + items[len(features) :].tobytes()


class Shelf(NamedTuple):
    """A defense's records of each key."""

    limit: int  # bytes per key, in base64; records that no longer fit are dropped
    recalled: bool = False  # whether `filter` reads them, and so whether clearing a key forgets them

    @classmethod
    def of(cls, records: int, size: int, recalled: bool = False) -> "Shelf":
        """Room for so many records of `size` bytes."""
        return cls(records * len(base64.b64encode(bytes(size))), recalled)
