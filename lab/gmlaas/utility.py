"""What a policy costs a benign client, who asks about real held-out items."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel
from scipy.special import softmax

from gmlaas.evaluation import Split
from gmlaas.hosting import local_transport
from gmlaas_server.predictor import Predictor
from gmlaas_shared.datasets import stored_dataset
from gmlaas_shared.modelfile import load_model
from gmlaas_shared.traffic import RealTraffic


class Utility(BaseModel, frozen=True):
    requests: int
    accuracy: float
    undefended_accuracy: float  # on the same requests
    agreement: float  # with the undefended labels
    l1: float  # mean distance from the undefended probabilities
    id_accuracy: float | None  # asking for the same items by id, on a hosted graph
    undefended_id_accuracy: float | None


class BenignClient:
    """Up to `requests` held-out items in a fixed random order, and the undefended model to compare with."""

    def __init__(self, victim: Path, split: Split, requests: int) -> None:
        self.data = stored_dataset(victim)
        self.plain = Predictor(load_model(victim), self.data)
        self.traffic = RealTraffic(self.data, self.plain.network.spec.layers)
        self.rows = np.random.default_rng(0).permutation(getattr(self.data, split).numpy())[:requests]
        self.truth = self.data.y.numpy()[self.rows]


def measure_utility(
    victim: Path, policy: Mapping[str, Any], split: Split = "test", requests: int = 1000
) -> Utility:
    """One key sends up to `requests` items, one per request: a graph, or a node's or pair's neighbourhood."""
    client, served, wanted = BenignClient(victim, split, requests), [], []
    plain, traffic, rows, truth = client.plain, client.traffic, client.rows, client.truth
    by_id: list[float | None] = [None, None]
    with local_transport(
        victim, **{**policy, "output": "probs", "rate": "off", "budget": "off"}
    ) as transport:
        if transport.card.hosted_nodes:
            query = traffic.by_id(rows)
            labels = transport.send(query, "ids")[0].labels, plain.logits(query).argmax(1)
            by_id = [(each == truth).mean() for each in labels]
        for row in rows:
            answer, _ = transport.send(query := traffic.whole(row), str(row))
            assert answer.probs is not None
            served.append((answer.labels[0], answer.probs[0]))
            wanted.append(softmax(plain.logits(query)[0]))
    answers, probs = map(np.array, zip(*served, strict=True))
    return Utility(
        requests=len(rows),
        accuracy=(answers == truth).mean(),
        undefended_accuracy=(np.argmax(wanted, 1) == truth).mean(),
        agreement=(answers == np.argmax(wanted, 1)).mean(),
        l1=np.abs(probs - wanted).sum(1).mean(),
        id_accuracy=by_id[0],
        undefended_id_accuracy=by_id[1],
    )
