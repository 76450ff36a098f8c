"""Standing between an attack and the server, to change how its queries are sent."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch

from gmlaas_attacker.answers import answered_rows, as_guess, has_guesses
from gmlaas_attacker.oracle import Oracle, ShutOut
from gmlaas_attacker.transports.splitting import join_answers, node_groups, part_of
from gmlaas_shared.backbones import Network
from gmlaas_shared.errors import Unsupported
from gmlaas_shared.graphs.tensors import Graph
from gmlaas_shared.outputs import output_kind
from gmlaas_shared.query import Answer, Ints, Query

GROWTH = 0.01  # a request's size, unless it is set, as a share of the rows asked so far
ROUNDING = 1e-3  # the most that a repeated answer differs, since sums round differently in another batch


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
            raise Unsupported("an attack that asks by id cannot be wrapped: ids cannot be disguised")
        parts = []
        for rows, request in self._requests(query):
            answer = None if self.stopped else self.send(request)
            self.stopped = answer is None or not self.left or self._shut_out
            self._heard |= answer is not None and bool(answered_rows(answer).any())
            if self._shut_out and not self._heard:
                raise ShutOut  # only the tactic's own queries were answered
            parts.append((rows, answer or self._guess(request)))
        return join_answers(parts)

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
        groups = node_groups(query)
        ends = np.bincount(owners_of(query, groups)).cumsum()
        first, done = 0, 0
        while done < query.rows:
            size = min(self._rows or GROWTH * self._asked, self.left or query.rows)
            last = max(np.searchsorted(ends, done, "right"), np.searchsorted(ends, done + size, "right") - 1)
            rows, request = part_of(query, (first <= groups) & (groups <= last))
            first, done, self._asked = int(last) + 1, done + len(rows), self._asked + len(rows)
            yield rows, request

    @torch.no_grad()
    def _guess(self, request: Query) -> Answer:
        """The surrogate's own answer teaches it nothing, and lets it finish a round on the true ones."""
        if self.model is None:
            logits = 1e-3 * torch.randn(request.rows, self.card.classes)
        else:
            logits = Graph.of(request).logits(self.model)
        answer = output_kind(self.card).guess(logits, self._scored)
        # Only a class that the surrogate already gives is harmless to learn.
        return as_guess(answer) if self._shut_out or self.card.kind != "classes" else answer


def owners_of(query: Query, groups: Ints) -> Ints:
    """The group of each row, from that of each node."""
    if query.batch is not None:
        return np.arange(query.rows)
    if query.pairs is not None:
        sources: Ints = query.pairs[0]
        return groups[sources]
    return groups if query.targets is None else groups[query.targets]


def side_by_side(queries: Sequence[Query]) -> Query:
    """`Query.join`, where perhaps only some name their targets."""
    if any(query.targets is not None for query in queries):
        queries = [replace(q, targets=np.arange(q.rows)) if q.targets is None else q for q in queries]
    return Query.join(queries)
