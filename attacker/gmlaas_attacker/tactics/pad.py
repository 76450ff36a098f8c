"""Surrounding forged targets with real nodes that are not paid for."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

import torch
from pydantic import Field, PositiveInt

from gmlaas_attacker.attacks import Pool, Situation, Variant
from gmlaas_attacker.oracle import Oracle
from gmlaas_attacker.queries.columns import random_edge_fields
from gmlaas_attacker.queries.pieces import cut
from gmlaas_attacker.tactics.base import Tactic
from gmlaas_attacker.tactics.relay import Relay
from gmlaas_shared.card import Card, Knowledge
from gmlaas_shared.errors import Unsupported
from gmlaas_shared.graphs.tensors import Graph
from gmlaas_shared.query import Answer, Query


class Pad(Tactic, frozen=True):
    """Send a piece of the real graph with each forged node, and name only the forged ones as `targets`.

    A server that judged a request as a whole would see mostly real nodes. Padding that is `apart` has no edge
    to its target, and padding that is `downstream` only hears from it, so the answer stays as it was.
    `upstream` padding is in the target's receptive field, and the attack learns as if it were not there.
    """

    summary = "pads another attack's queries with real nodes that it does not pay for"
    tasks = ("node",)

    nodes: PositiveInt = Field(default=10, description="Unpaid real nodes for each target.")
    place: Literal["apart", "downstream", "upstream"] = Field(
        default="downstream", description="With no edge to the target, an edge from it, or an edge to it."
    )

    @property
    def knowledge(self) -> Knowledge:  # type: ignore[override]
        return "real data"

    @classmethod
    def variants(cls, situation: Situation) -> Iterator[Variant]:
        if situation.targets and situation.judges_keys and situation.task in cls.tasks:
            yield Variant(" mimic")

    def check(self, name: str, card: Card, pool: Pool | None) -> None:
        super().check(name, card, pool)
        if not card.limits.targets:
            raise Unsupported(f"{name} needs a server that takes targets, and that of {card.name} does not")

    def relay(self, oracle: Oracle, budget: int, pool: Pool | None) -> Relay:
        assert pool is not None
        return PadRelay(oracle, budget, self, pool)


class PadRelay(Relay):
    def __init__(self, oracle: Oracle, budget: int, settings: Pad, pool: Pool) -> None:
        super().__init__(oracle, budget, settings.rows)
        held = pool.graph.subgraph(pool.rows)
        self._size, self._place = min(settings.nodes, held.node_count), settings.place
        self._pieces, _ = cut(held, self._size)

    def send(self, request: Query) -> Answer | None:
        forged = Graph.of(request)
        targets = torch.arange(request.rows) if forged.targets is None else forged.targets
        padding = self._pieces.take(torch.randint(self._pieces.rows, [request.rows]))
        padded = Graph.join([replace(forged, targets=None), replace(padding, batch=None)])
        if self._place != "apart":
            links = torch.stack([targets, forged.node_count + self._size * torch.arange(request.rows)])
            links = links.flip(0) if self._place == "upstream" else links
            own, added = padded.edge_fields(), random_edge_fields(self.card, targets)
            fields = {name: torch.cat([own[name], added[name]]) for name in added}
            padded = padded.with_edges(torch.cat([padded.edge_index, links], 1), **fields)
        return self.pay(replace(padded, targets=targets).query())
