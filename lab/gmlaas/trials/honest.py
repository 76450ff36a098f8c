"""The honest client, who asks about real held-out items, and what a policy costs it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import BaseModel

from gmlaas.trials.evaluation import Split
from gmlaas.trials.hosting import Deployment, Host, hosted
from gmlaas.trials.processes import ProcessPool
from gmlaas_attacker.oracle import Transport, idempotency_key_of
from gmlaas_server.inference.predictor import Predictor
from gmlaas_shared.datasets import stored_dataset
from gmlaas_shared.datasets.traffic import RealTraffic
from gmlaas_shared.errors import BudgetSpent, Flagged, Invalid, Refusal, TooLarge
from gmlaas_shared.models.folder import load_model, read_info
from gmlaas_shared.outputs import OutputKind, output_kind
from gmlaas_shared.query import Answer, Ints, Query


@dataclass(frozen=True)
class Request:
    query: Query
    undefended: Answer  # with probabilities
    truth: NDArray[Any]  # the true labels of its rows, or where those are unknown, the undefended ones


@dataclass(frozen=True)
class Exchange:
    request: Request
    served: Answer | None = None
    refusal: type[Refusal] | None = None
    latency: float = 0.0  # seconds


@dataclass(frozen=True)
class Session:
    """The requests of one key. Its scores are over those that were answered."""

    kind: OutputKind
    exchanges: list[Exchange]

    @property
    def answered(self) -> list[Exchange]:
        return [each for each in self.exchanges if each.served]

    @property
    def flagged(self) -> bool:
        return any(each.refusal is Flagged for each in self.exchanges)

    def accuracy(self) -> float:
        return self._compare(
            (each.served.labels, each.request.truth) for each in self.exchanges if each.served
        )

    def agreement(self) -> float:
        """With the undefended labels."""
        return self._compare(
            (each.served.labels, each.request.undefended.labels) for each in self.exchanges if each.served
        )

    def undefended_accuracy(self, exchanges: Iterable[Exchange]) -> float:
        return self._compare((each.request.undefended.labels, each.request.truth) for each in exchanges)

    def _compare(self, pairs: Iterable[tuple[NDArray[Any], NDArray[Any]]]) -> float:
        sides = [torch.from_numpy(np.concatenate(side)) for side in zip(*pairs, strict=True)]
        return self.kind.agreement(*sides) if sides else 0.0


class HonestClient:
    """It makes requests about the victim's own data, and knows their undefended answers."""

    def __init__(self, victim: Path) -> None:
        self.data = stored_dataset(victim)
        self._undefended = Predictor(load_model(victim), self.data)
        self._traffic = RealTraffic(self.data, self._undefended.network.spec.layers)

    def held_out(self, split: Split, items: int) -> Ints:
        """Up to so many rows, in a fixed random order."""
        rows: Ints = np.random.default_rng(0).permutation(getattr(self.data, split).numpy())
        return rows[:items]

    def about(self, row: int, nodes: int | None = None) -> Query:
        """A graph, or a node or pair with its neighbourhood, cut to the nearest `nodes`: one query."""
        query = self._traffic.whole(row, None if self.data.task == "graph" else nodes)
        return replace(query, targets=np.zeros(1, np.int64)) if self.data.task == "node" else query

    def subgraphs(self, rows: Ints) -> Iterator[Request]:
        return (self.request(self.about(row), np.array([row])) for row in rows)

    def ids(self, rows: Ints, per_request: int = 1) -> Iterator[Request]:
        groups = np.split(rows, range(per_request, len(rows), per_request))
        return (self.request(self._traffic.by_id(group), group) for group in groups)

    def request(self, query: Query, rows: Ints | None = None) -> Request:
        """`rows` are the items of the dataset that it asks about, if it does."""
        undefended = output_kind(self.data).answer(self._undefended.logits(query), "probs")
        return Request(query, undefended, undefended.labels if rows is None else self.data.y.numpy()[rows])


def ask(key: Transport, requests: Iterable[Request], name: str = "honest") -> Session:
    """Once the key is spent or flagged, the remaining requests count as refused. An outage is an error."""
    exchanges, refusal = [], None
    for number, request in enumerate(requests):
        if refusal not in (BudgetSpent, Flagged):
            try:
                answer, cost = key.send(request.query, idempotency_key_of(name, number))
            except (BudgetSpent, Flagged, Invalid, TooLarge) as error:
                refusal = type(error)
            else:
                exchanges.append(Exchange(request, answer, latency=cost.latency))
                continue
        exchanges.append(Exchange(request, refusal=refusal))
    return Session(output_kind(key.card), exchanges)


class HonestCost(BaseModel, frozen=True):
    """What a policy's defenses do to one honest key's answers."""

    requests: int
    refused: int = 0  # by a defense; each counts as a wrong answer
    accuracy: float
    undefended_accuracy: float  # on the same requests
    agreement: float  # with the undefended labels
    l1: float  # mean distance from the undefended probabilities or values, of the answered requests
    id_accuracy: float | None  # asking for the same items by id, on a hosted graph
    undefended_id_accuracy: float | None


def honest_cost(
    processes: ProcessPool, deployment: Deployment, split: Split = "test", requests: int = 1000
) -> HonestCost:
    """With probabilities, if the model has any, and without limits, so that only the defenses count."""
    upstream = read_info(deployment.victim).upstream
    output = "labels" if upstream and not upstream.gives_scores else "probs"
    policy = {**deployment.policy, "output": output, "rate": "off", "budget": "off"}
    with hosted(processes, replace(deployment, policy=policy, transport="local", waits=False)) as host:
        return processes.call(_honest_cost, host, deployment.victim, split, requests)


def _honest_cost(host: Host, victim: Path, split: Split, requests: int) -> HonestCost:
    client = HonestClient(victim)
    rows = client.held_out(split, requests)
    with host.clients(1) as (key,):
        by_id = ask(key, client.ids(rows, requests), "ids") if key.card.hosted_nodes else None
        session = ask(key, client.subgraphs(rows))
    sent, answered = len(session.exchanges), len(session.answered)
    distances = [_distance(each.served, each.request.undefended) for each in session.exchanges if each.served]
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


def _distance(served: Answer, undefended: Answer) -> float:
    if served.probs is not None and undefended.probs is not None:
        return float(np.abs(served.probs - undefended.probs).sum())
    if served.values is not None:
        return float(np.abs(served.values - undefended.labels).sum())
    return 2.0 * float((served.labels != undefended.labels).sum())  # between one-hot rows
