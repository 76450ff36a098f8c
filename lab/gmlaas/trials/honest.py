"""What a policy costs a benign client, who asks about real held-out items."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel
from scipy.special import softmax

from gmlaas.trials.evaluation import Split
from gmlaas.trials.hosting import local_transport
from gmlaas.trials.throttling import unthrottled
from gmlaas_attacker.oracle import Transport
from gmlaas_server.inference.predictor import Predictor
from gmlaas_server.settings import exact_settings
from gmlaas_shared.datasets import stored_dataset
from gmlaas_shared.datasets.traffic import RealTraffic
from gmlaas_shared.errors import Flagged, Invalid
from gmlaas_shared.models.folder import load_model
from gmlaas_shared.query import Answer, Query

NO_LABEL = -1


class Utility(BaseModel, frozen=True):
    requests: int
    refused: int = 0  # by a defense; each counts as a wrong answer
    accuracy: float
    undefended_accuracy: float  # on the same requests
    agreement: float  # with the undefended labels
    l1: float  # mean distance from the undefended probabilities, of the answered requests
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
    client = BenignClient(victim, split, requests)
    plain, traffic, rows, truth = client.plain, client.traffic, client.rows, client.truth
    by_id: list[float | None] = [None, None]
    labels, wanted, distances = [], [], []
    defenses = unthrottled(exact_settings(**policy).active_defenses())
    lifted = {"output": "probs", "rate": "off", "budget": "off", "defenses": defenses}
    with local_transport(victim, **{**policy, **lifted}) as transport:
        if transport.card.hosted_nodes:
            answer = _ask(transport, query := traffic.by_id(rows), "ids")
            undefended = (plain.logits(query).argmax(1) == truth).mean()
            by_id = [(answer.labels == truth).mean() if answer else 0, undefended]
        for row in rows:
            answer = _ask(transport, query := traffic.whole(row), str(row))
            wanted.append(softmax(plain.logits(query)[0]))
            labels.append(answer.labels[0] if answer else NO_LABEL)
            if answer:
                assert answer.probs is not None
                distances.append(np.abs(answer.probs[0] - wanted[-1]).sum())
    answers = np.array(labels)
    return Utility(
        requests=len(rows),
        refused=len(rows) - len(distances),
        accuracy=(answers == truth).mean(),
        undefended_accuracy=(np.argmax(wanted, 1) == truth).mean(),
        agreement=(answers == np.argmax(wanted, 1)).mean(),
        l1=np.mean(distances) if distances else 0,
        id_accuracy=by_id[0],
        undefended_id_accuracy=by_id[1],
    )


def _ask(transport: Transport, query: Query, idempotency_key: str) -> Answer | None:
    """None if a defense refuses the request or the key."""
    try:
        return transport.send(query, idempotency_key)[0]
    except (Flagged, Invalid):
        return None
