"""The honest client, who asks about real held-out items, and what a policy costs it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path

import numpy as np
import torch
from pydantic import BaseModel

from gmlaas.trials.evaluation import Split
from gmlaas.trials.hosting import Deployment, Host, hosted
from gmlaas.trials.processes import ProcessPool
from gmlaas_attacker.answers import part
from gmlaas_attacker.oracle import Transport, idempotency_key_of
from gmlaas_server.inference.predictor import Predictor
from gmlaas_shared.datasets import stored_dataset
from gmlaas_shared.datasets.traffic import RealTraffic
from gmlaas_shared.errors import BudgetSpent, Flagged, Invalid, TooLarge
from gmlaas_shared.models.folder import load_model
from gmlaas_shared.outputs import OutputKind, output_kind
from gmlaas_shared.query import Answer, Ints, Query

Request = tuple[Ints, Query]  # items of the dataset, and a query whose first rows are about them


@dataclass(frozen=True)
class Exchange:
    """One request. The answers have a row for each of its items."""

    queries: int
    truth: Ints
    undefended: Answer  # with probabilities
    served: Answer | None  # None if it was refused
    latency: float  # seconds


@dataclass
class Session:
    """The requests of one key."""

    kind: OutputKind
    exchanges: list[Exchange] = field(default_factory=list)
    flagged: bool = False  # whether a defense shut the key out

    @property
    def answered(self) -> list[Exchange]:
        return [each for each in self.exchanges if each.served]

    def accuracy(self) -> float:
        """Over the answered requests, like `agreement`."""
        return self._compare((each.served.labels, each.truth) for each in self.exchanges if each.served)

    def agreement(self) -> float:
        """With the undefended labels."""
        return self._compare(
            (each.served.labels, each.undefended.labels) for each in self.exchanges if each.served
        )

    def undefended_accuracy(self, exchanges: Iterable[Exchange]) -> float:
        return self._compare((each.undefended.labels, each.truth) for each in exchanges)

    def _compare(self, pairs: Iterable[tuple[Ints, Ints]]) -> float:
        sides = [torch.from_numpy(np.concatenate(side)) for side in zip(*pairs, strict=True)]
        return self.kind.agreement(*sides) if sides else 0.0


class HonestClient:
    """It holds up to `items` held-out items in a fixed random order, and knows the undefended answers."""

    def __init__(self, victim: Path, split: Split, items: int) -> None:
        self.data = stored_dataset(victim)
        self.rows = np.random.default_rng(0).permutation(getattr(self.data, split).numpy())[:items]
        self._undefended = Predictor(load_model(victim), self.data)
        self._traffic = RealTraffic(self.data, self._undefended.network.spec.layers)
        self._kind, self._numbers = output_kind(self.data), count(1)

    def subgraphs(self) -> Iterable[Request]:
        """One item a request: a graph, or a node's or pair's neighbourhood."""
        return ((np.array([row]), self._traffic.whole(row)) for row in self.rows)

    def ids(self, per_request: int = 1) -> Iterable[Request]:
        groups = np.split(self.rows, range(per_request, len(self.rows), per_request))
        return ((rows, self._traffic.by_id(rows)) for rows in groups)

    def undefended(self, query: Query) -> Answer:
        return self._kind.answer(self._undefended.logits(query), "probs")

    def ask(self, key: Transport, requests: Iterable[Request], max_queries: float = math.inf) -> Session:
        """Once the key is spent or flagged, the remaining requests count as refused."""
        session, queries, spent = Session(self._kind), 0, False
        for rows, query in requests:
            if queries >= max_queries:
                break
            queries += query.rows
            items, served, latency = slice(len(rows)), None, 0.0
            if not (spent or session.flagged):
                try:
                    answer, cost = key.send(query, idempotency_key_of("honest", next(self._numbers)))
                    served, latency = part(answer, items), cost.latency
                except (BudgetSpent, Flagged, Invalid, TooLarge) as refusal:
                    spent, session.flagged = isinstance(refusal, BudgetSpent), isinstance(refusal, Flagged)
            undefended = part(self.undefended(query), items)
            truth = self.data.y.numpy()[rows]
            session.exchanges.append(Exchange(query.rows, truth, undefended, served, latency))
        return session


class HonestCost(BaseModel, frozen=True):
    """What a policy's defenses do to one honest key's answers."""

    requests: int
    refused: int = 0  # by a defense; each counts as a wrong answer
    accuracy: float
    undefended_accuracy: float  # on the same requests
    agreement: float  # with the undefended labels
    l1: float  # mean distance from the undefended probabilities, of the answered requests
    id_accuracy: float | None  # asking for the same items by id, on a hosted graph
    undefended_id_accuracy: float | None


def honest_cost(
    processes: ProcessPool, deployment: Deployment, split: Split = "test", requests: int = 1000
) -> HonestCost:
    """With probabilities and without limits, so that only the defenses count."""
    policy = {**deployment.policy, "output": "probs", "rate": "off", "budget": "off"}
    with hosted(processes, replace(deployment, policy=policy, transport="local", waits=False)) as host:
        return processes.call(_honest_cost, host, deployment.victim, split, requests)


def _honest_cost(host: Host, victim: Path, split: Split, requests: int) -> HonestCost:
    client = HonestClient(victim, split, requests)
    with host.clients(1) as (key,):
        by_id = client.ask(key, client.ids(requests)) if key.card.hosted_nodes else None
        session = client.ask(key, client.subgraphs())
    sent, answered = len(session.exchanges), len(session.answered)
    distances = [_distance(each) for each in session.answered]
    return HonestCost(
        requests=sent,
        refused=sent - answered,
        accuracy=session.accuracy() * (answered / sent),
        undefended_accuracy=session.undefended_accuracy(session.exchanges),
        agreement=session.agreement() * (answered / sent),
        l1=np.mean(distances) if distances else 0,
        id_accuracy=by_id.accuracy() if by_id else None,
        undefended_id_accuracy=by_id.undefended_accuracy(by_id.exchanges) if by_id else None,
    )


def _distance(exchange: Exchange) -> np.float32:
    assert exchange.served and exchange.served.probs is not None and exchange.undefended.probs is not None
    return np.float32(np.abs(exchange.served.probs - exchange.undefended.probs).sum())
