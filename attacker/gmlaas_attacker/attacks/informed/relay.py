"""Standing between an attack and the server, to change how its queries are sent."""

import json
from collections.abc import Iterator
from functools import cached_property
from typing import Annotated, Any, ClassVar, Self

import numpy as np
import torch
from pydantic import BeforeValidator, Field, PositiveInt, model_validator

from gmlaas_attacker.answers import answered_rows, as_guess, has_guesses
from gmlaas_attacker.attacks import build_attack
from gmlaas_attacker.attacks.base import Attack, Pool, Step
from gmlaas_attacker.oracle import Oracle, ShutOut
from gmlaas_attacker.runs.guessing import answer_from
from gmlaas_attacker.transports.splitting import induced, inseparable, merged
from gmlaas_shared.backbones import Network
from gmlaas_shared.card import Card, Knowledge, Task
from gmlaas_shared.errors import GmlaasError
from gmlaas_shared.graphs.tensors import inputs_of
from gmlaas_shared.query import Answer, Ints, Query

GROWTH = 0.01  # a request's size, unless it is set, as a share of the rows asked so far


class Relay:
    """An Oracle that cuts queries into requests, and hands each to `send`."""

    def __init__(self, oracle: Oracle, budget: int, rows: int | None) -> None:
        self.card, self.left, self.stopped = oracle.card, budget, False
        self.model: Network | None = None
        self._oracle, self._rows, self._asked = oracle, rows, 0
        self._shut_out = False  # whether the oracle has begun to guess
        self._heard = False  # whether the attack has been given a true answer
        self._scored = self.card.output == "probs"  # until an answer shows otherwise

    def ask(self, query: Query) -> Answer:
        if query.x is None:
            raise GmlaasError("an attack that asks by id cannot be wrapped: ids cannot be disguised")
        parts = []
        for rows, request in self._requests(query):
            answer = None if self.stopped else self.send(request)
            self.stopped = answer is None or not self.left or self._shut_out
            self._heard |= answer is not None and bool(answered_rows(answer).any())
            if self._shut_out and not self._heard:
                raise ShutOut  # only the tactic's own queries were answered
            parts.append((rows, answer or self._guess(request)))
        return merged(parts)

    def send(self, request: Query) -> Answer | None:
        """None stops the attack."""
        return self.pay(request)

    def pay(self, request: Query) -> Answer | None:
        if request.rows > self.left or self._shut_out:
            return None
        self.left -= request.rows
        answer = self._oracle.ask(request)
        self._shut_out, self._scored = has_guesses(answer), answer.probs is not None
        return answer

    def _requests(self, query: Query) -> Iterator[tuple[Ints, Query]]:
        """Each holds whole graphs, at least one."""
        groups = inseparable(query)
        ends = np.bincount(owners_of(query, groups)).cumsum()
        first, done = 0, 0
        while done < query.rows:
            size = min(self._rows or GROWTH * self._asked, self.left or query.rows)
            last = max(np.searchsorted(ends, done, "right"), np.searchsorted(ends, done + size, "right") - 1)
            rows, request = induced(query, (first <= groups) & (groups <= last))
            first, done, self._asked = int(last) + 1, done + len(rows), self._asked + len(rows)
            yield rows, request

    @torch.no_grad()
    def _guess(self, request: Query) -> Answer:
        """The surrogate's own answer teaches it nothing, and lets it finish a round on the true ones."""
        if self.model is None:
            logits = 1e-3 * torch.randn(request.rows, self.card.classes)
        else:
            logits = self.model(**inputs_of(request))
        answer = answer_from(logits, self._scored)
        return as_guess(answer) if self._shut_out else answer


class Paced(Attack, frozen=True):
    rows: PositiveInt | None = Field(default=None, description="In a request. By default it grows from one.")


class Tactic(Paced, frozen=True):
    """Runs the attack `method`, with its `settings`, through a relay."""

    tasks: ClassVar[tuple[Task, ...]] = ("node", "link", "graph")

    method: str = "mimic"
    settings: Annotated[
        dict[str, Any], BeforeValidator(lambda v: json.loads(v) if isinstance(v, str) else v)
    ] = Field(default={})

    @cached_property
    def inner(self) -> Attack:
        return build_attack(self.method, self.settings)

    @model_validator(mode="after")
    def _buildable(self) -> Self:
        _ = self.inner
        return self

    @property
    def knowledge(self) -> Knowledge:  # type: ignore[override]
        return self.inner.knowledge

    @property
    def real_share(self) -> float:
        return self.inner.real_share

    def check(self, name: str, card: Card, pool: Pool | None) -> None:
        super().check(name, card, pool)
        self.inner.check(self.method, card, self._shared(pool))

    def relay(self, oracle: Oracle, budget: int, pool: Pool | None) -> Relay:
        raise NotImplementedError

    def run(self, oracle: Oracle, budget: int, pool: Pool | None) -> Iterator[Step]:
        relay, inner = self.relay(oracle, budget, pool), self.inner
        if isinstance(inner, Paced) and inner.rows is None:  # requests are cut here, once
            inner = inner.model_copy(update={"rows": budget})
        for step in inner.run(relay, budget, self._shared(pool)):
            relay.model = step.model
            yield step
            if relay.stopped:
                return

    def _shared(self, pool: Pool | None) -> Pool | None:
        return None if self.inner.knowledge == "data-free" else pool


def owners_of(query: Query, groups: Ints) -> Ints:
    """The group of each row, from that of each node."""
    if query.batch is not None:
        return np.arange(query.rows)
    return groups if query.pairs is None else groups[query.pairs[0]]
