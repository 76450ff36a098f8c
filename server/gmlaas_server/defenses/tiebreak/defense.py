"""Answering near ties by a keyed coin."""

import hmac
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from pydantic import Field

from gmlaas_server.defenses.base import Context, State
from gmlaas_server.defenses.tiebreak.band import fit_band
from gmlaas_server.defenses.tiebreak.betting import bet
from gmlaas_server.defenses.tiebreak.cells import Cells, fit_cells
from gmlaas_server.defenses.tiebreak.ties import Tie, closest, gaps, serve
from gmlaas_server.defenses.tracing import Findings, Mark, Probed, Tracer, key_secret
from gmlaas_server.inference.predictor import Predictor
from gmlaas_server.metering.items import Item
from gmlaas_server.metering.kept import ID_BYTES
from gmlaas_shared.errors import BadSetting
from gmlaas_shared.graphs.tensors import Graph
from gmlaas_shared.query import Floats, Query

MAX_LOSS = {"node": 0.003, "link": 0.003, "graph": 0.005}


class Tiebreak(Tracer, frozen=True):
    """Where the victim rates two answers as nearly equal, let a coin choose, and keep the item.

    The coin is an HMAC of the key's id, the item's cell and the two answers. A surrogate learns its key's
    coins with the rest of the answers. See docs/methods/watermark.md.
    """

    summary = "answers near ties by a coin of each key's own, by which a surrogate is traced to it"
    explanation = (
        "Where the model rated two answers as nearly equal, the server let a secret coin choose, with other "
        "coins for each key. A model that never saw a key's answers follows about half of its coins, however "
        "like the owner's model it is. The test bets on each coin, by what the suspect answers to that item."
    )
    needs_scores = True
    kinds = ("classes", "labels")
    randomised = False

    max_loss: float | None = Field(
        default=None, gt=0, lt=1, description="Of accuracy, on average. By default 0.003, or 0.005 on graphs."
    )
    max_changed: float = Field(
        default=0.03, gt=0, le=0.5, description="The share of answers that may change."
    )

    _coins: "Coins"

    @classmethod
    def as_candidate(cls, queries_per_key: int) -> dict[str, Any]:
        return {}

    def fit(self, victim: Predictor, pool: Graph | None) -> State:
        if pool is not None:
            raise BadSetting("tiebreak takes no --pool: it learns from the victim's own data alone")
        sizes = fit_band(victim, self.max_loss or MAX_LOSS[victim.data.task], self.max_changed)
        if not sizes["band"] > 0:
            raise BadSetting(
                "tiebreak cannot meet its limits on this model, since too many of its answers are exact ties"
            )
        return fit_cells(victim.data) | {name: torch.tensor(size) for name, size in sizes.items()}

    def describe_fit(self, state: State) -> str:
        return (
            f"Answers within {float(state['band']):.3g} logits of each other are ties. On your held-out "
            f"items that changes {float(state['changed']):.1%} of answers, and should cost "
            f"{100 * float(state['loss']):.2f} points of accuracy."
        )

    def attach(self, victim: Predictor, state: State) -> None:
        super().attach(victim, state)
        self._coins = Coins(float(state["band"]), Cells(state, victim.data), victim.network.spec.kind)

    def mark(self, query: Query, logits: Floats, context: Context) -> list[Mark]:
        return self._coins.toss(query, logits, context)

    @staticmethod
    def rank(item: Item) -> float:
        return abs(Tie.of(item.note).lead)

    @staticmethod
    def test(probed: Mapping[str, Probed], keys: int, victim: Callable[[Sequence[Item]], Floats]) -> Findings:
        return bet(probed, keys)


class Coins:
    def __init__(self, band: float, cells: Cells, kind: str) -> None:
        self._band, self._cells, self._multi_label = band, cells, kind == "labels"

    def toss(self, query: Query, logits: Floats, context: Context) -> list[Mark]:
        (rows,) = np.nonzero(gaps(logits, self._multi_label) < self._band)
        if not len(rows):
            return []
        secret, marks = key_secret(context, "tiebreak"), []
        for row, cell in zip(rows.tolist(), self._cells.of(query, rows), strict=True):
            low, high, lead = closest(logits[row], self._multi_label)
            digest = hmac.digest(secret, cell + struct.pack("<II", low, high), "sha256")
            tie = Tie(low, high, lead / self._band, served_high=bool(digest[-1] & 1))
            serve(logits[row], tie)
            marks.append(Mark(int.from_bytes(digest[:ID_BYTES]), row, tie.note()))
        return marks
