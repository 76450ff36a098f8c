"""Hiding probes among a few real queries."""

from typing import Literal

import numpy as np
import torch
from pydantic import Field, PositiveInt

from gmlaas_attacker.answers import part
from gmlaas_attacker.attacks import Pool
from gmlaas_attacker.oracle import Oracle
from gmlaas_attacker.queries.columns import coded
from gmlaas_attacker.queries.edits import parts
from gmlaas_attacker.queries.pieces import separated
from gmlaas_attacker.tactics.base import Tactic
from gmlaas_attacker.tactics.relay import Relay, side_by_side
from gmlaas_shared.card import Knowledge
from gmlaas_shared.graphs.tensors import query_of
from gmlaas_shared.query import Answer, Query

COVER_REQUESTS = 3  # before each request of probes, when they travel apart


class Dilute(Tactic, frozen=True):
    """Send a few real graphs or nodes again and again, ahead of the probes.

    The surrogate does not learn from their answers, so it shows what the probes got through. What real data
    gives by itself is the subject of `active`.
    """

    summary = "hides another attack's queries among a few real ones"
    tasks = ("node", "graph")

    held: PositiveInt = Field(default=10, description="Real graphs, or real nodes without their edges.")
    share: float = Field(default=0.5, ge=0, lt=1, description="Of all queries, the share that is real.")
    mix: Literal["within", "across"] = Field(default="within", description="Mix within requests or across.")
    # Of a node's features or, at most, of a graph's nodes.
    dropped: float = Field(default=0.0, ge=0, lt=1, description="The share that a repeat loses, to look new.")

    @property
    def knowledge(self) -> Knowledge:  # type: ignore[override]
        return "real data"

    def relay(self, oracle: Oracle, budget: int, pool: Pool | None) -> Relay:
        assert pool is not None
        return DiluteRelay(oracle, budget, self, pool)


class DiluteRelay(Relay):
    def __init__(self, oracle: Oracle, budget: int, settings: Dilute, pool: Pool) -> None:
        super().__init__(oracle, budget, settings.rows)
        self._settings, self._owed, self._sent = settings, 0.0, 0
        held = pool.sample(settings.held)
        if pool.graph.batch is None:
            self._held = separated(pool.graph.subgraph(held), torch.arange(len(held)))
        else:
            self._held = pool.graph.take(held)

    def send(self, request: Query) -> Answer | None:
        self._owed += request.rows * self._settings.share / (1 - self._settings.share)
        count = round(self._owed)
        if count + request.rows > self.left:
            return None
        self._owed -= count
        numbers, self._sent = np.arange(self._sent, self._sent + count), self._sent + count
        if self._settings.mix == "within" and count:
            answer = self.pay(side_by_side([self._cover(numbers), request]))
            return answer and part(answer, slice(count, None))
        for some in filter(len, np.array_split(numbers, COVER_REQUESTS)):
            self.pay(self._cover(some))
        return self.pay(request)

    def _cover(self, numbers: np.ndarray) -> Query:
        graphs = self._held.take(torch.tensor(numbers) % self._held.rows)
        kept = 1 - self._settings.dropped
        if self.card.task == "graph":
            return parts(graphs, least=kept).query()
        codes = coded(self.card.categories, self.card.features)
        ordinary = graphs.x.masked_fill(codes, 0)
        x = ordinary * (torch.rand_like(ordinary) < kept)
        # Rows often have a fixed sum. Where features are 0 or 1, the range undoes this.
        x *= ordinary.abs().sum(1, keepdim=True) / x.abs().sum(1, keepdim=True).clamp(min=1e-30)
        return query_of(x=graphs.x.where(codes, x.clamp(*self.card.feature_range)))
