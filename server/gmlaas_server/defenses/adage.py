"""ADAGE-style coverage: the more of the data a key has touched, the worse its answers."""

from collections.abc import Sequence

import numpy as np
import torch
from pydantic import Field
from scipy.special import expit
from sklearn.cluster import KMeans
from torch import Tensor

from gmlaas_server.defense_parts.communities import communities
from gmlaas_server.defense_parts.distances import hops_to_targets
from gmlaas_server.defenses.base import Context, Defense, State
from gmlaas_server.defenses.flip import Flip
from gmlaas_server.evidence import Shelf
from gmlaas_server.inference.predictor import Predictor
from gmlaas_shared.backbones.base import graph_sums
from gmlaas_shared.graphs.tensors import Graph, inputs_of
from gmlaas_shared.protocol.suspicion import Assessment
from gmlaas_shared.query import Floats, Query

CAUGHT = 0.05  # the harm grows gradually; a key is shown as flagged from this share of swapped labels


class Adage(Defense, frozen=True):
    """After Xu, Boenisch and Dziedzic 2025 (arXiv 2503.00065), from descriptions of it, not their code.

    An item touches the community whose centre is nearest to its embedding. With t the share that a key has
    touched, its top class is swapped for another with probability 1 / (1 + exp(10 (1 - 2t))).

    Communities are the largest that Louvain finds; for whole graphs, k-means clusters of mean embeddings.
    The swap is keyed by the item, as in `flip`, and t includes the request being answered.
    """

    summary = "gives a key more wrong labels the more of the data it has touched"

    communities: int = Field(default=100, ge=2, le=2**16, description="Communities of data, at most.")

    _victim: Predictor
    _centres: Tensor

    def fit(self, victim: Predictor, pool: Graph | None) -> State:
        data = victim.data
        if data.task == "graph":
            h = _embeddings(victim, data.graph.take(torch.cat([data.train, data.val])).query()).cpu().numpy()
            clusters = KMeans(min(self.communities, len(np.unique(h, axis=0))), n_init=1, random_state=0)
            return {"centres": torch.tensor(clusters.fit(h).cluster_centers_)}
        groups = torch.tensor(communities(data), device=victim.device)
        if data.task == "node":
            groups[data.test] = -1
        largest = groups[groups >= 0].unique()[: self.communities]
        return {"centres": torch.stack([victim.hosted[groups == group].mean(0) for group in largest])}

    def attach(self, victim: Predictor, state: State) -> None:
        self._victim, self._centres = victim, state["centres"]

    def shelf(self) -> Shelf:
        return Shelf.of(len(self._centres), 2, recalled=True)

    def records(self, query: Query, context: Context) -> list[bytes]:
        touched = torch.cdist(_embeddings(self._victim, query), self._centres).argmin(1).unique()
        return [community.to_bytes(2) for community in touched.tolist()]

    def assess(self, records: Sequence[bytes]) -> Assessment:
        swapped, touched = self._swapped(records), f"{len(records)} of {len(self._centres)} communities"
        return Assessment(
            swapped / CAUGHT, f"it has touched {touched}, so {swapped:.1%} of its labels are wrong"
        )

    def filter(self, query: Query, logits: Floats, context: Context) -> Floats:
        return Flip(prob=self._swapped(context.records)).filter(query, logits, context)

    def _swapped(self, records: Sequence[bytes]) -> float:
        share = len(records) / len(self._centres)
        return float(expit(10 * (2 * share - 1)))


def _embeddings(victim: Predictor, query: Query) -> Tensor:
    """Of the nodes or graphs asked about, or of the targets and their receptive field."""
    query, hops = query.completed(victim.network.spec), victim.network.spec.layers
    with torch.inference_mode():
        inputs = inputs_of(query, victim.device)
        h = victim.hosted if query.x is None else victim.embed(query, inputs)
        if query.batch is not None:
            return graph_sums(h, inputs["batch"]) / inputs["batch"].bincount()[:, None]
        asked = query.nodes if query.pairs is None else np.unique(query.pairs)
        if query.targets is not None:
            asked = np.flatnonzero(hops_to_targets(query, hops) <= hops)
        return h if asked is None else h[torch.tensor(asked, device=h.device)]
