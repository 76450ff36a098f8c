"""A user's own attacks and defense."""

import numpy as np
from pydantic import Field

import gmlaas
from gmlaas_attacker.attacks import Attack, Step
from gmlaas_server.defenses import Defense
from gmlaas_shared.errors import Flagged
from gmlaas_shared.query import Query


class Demanding(Attack, frozen=True):
    summary = "has a setting with no default"

    depth: int = Field(description="How far to look.")


class ShutsOut(Defense, frozen=True):
    summary = "refuses everybody after some rows"

    after: int = Field(default=0, description="The rows that are answered.")
    _seen: int = 0

    def check(self, query):
        self._seen += query.rows
        if self._seen > self.after:
            raise Flagged("this key is flagged")


class Ring(Attack, frozen=True):
    summary = "asks about one ring of nodes, whatever the limits, and passes off a folder as its surrogate"

    folder: str

    def run(self, oracle, budget, pool):
        nodes = np.arange(budget)
        x = np.zeros((budget, oracle.card.features), np.float32)
        oracle.ask(Query(x, np.stack([nodes, np.roll(nodes, 1)])))
        yield Step(gmlaas.load_model(self.folder))
