"""How unlike the training data a query is, as the scale of its noise. All of it runs on the CPU."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from gmlaas_server.defense_parts.finetuning import part, prefixed
from gmlaas_server.defense_parts.structure import Structure, structure_of
from gmlaas_server.defenses.base import State
from gmlaas_server.defenses.reprogram.embedding import StructureEmbedding, averaging
from gmlaas_server.inference.predictor import Predictor
from gmlaas_shared.datasets import Dataset
from gmlaas_shared.datasets.traffic import RealTraffic
from gmlaas_shared.graphs.tensors import Graph
from gmlaas_shared.query import Query

FLOOR = 0.05  # added to every deviation, since some figures never vary in real data
GRAPHS, GRAPHS_PER_QUERY = 5000, 64
NEIGHBOURHOODS, EDGES = 500, 10_000_000  # in all, at most


class Similarity:
    def __init__(self, state: State) -> None:
        self.state = {name: tensor.cpu() for name, tensor in state.items()}

    def fit(self, victim: Predictor, pool: Graph | None) -> None:
        """Fill `state`, from anything but test items."""
        raise NotImplementedError

    def scales(self, query: Query) -> Tensor | None:
        """From 0 to 1, of shape [nodes, layers], where either may be 1. None stands for all zeros."""
        raise NotImplementedError

    def standardise(self, name: str, values: Tensor) -> Tensor:
        self.state[f"{name}.centre"] = values.mean(0)
        self.state[f"{name}.spread"] = values.std(0, correction=0) + FLOOR
        return self.standardised(name, values)

    def standardised(self, name: str, values: Tensor) -> Tensor:
        return (values - self.state[f"{name}.centre"]) / self.state[f"{name}.spread"]

    def open_embedding(self, layers: int) -> None:
        self.embedding = StructureEmbedding(layers).requires_grad_(False)
        if self.state:
            self.embedding.load_state_dict(part("embedding", self.state))

    def learn_embedding(self, structures: list[Structure]) -> None:
        self.embedding.requires_grad_().learn(structures)
        self.state |= prefixed("embedding", self.embedding.requires_grad_(False).state_dict())


class MeanCosine(Similarity):
    """Eq. 7's `(1 - alpha) / 2`. A layer's alpha is the mean cosine with the training graphs, of the
    standardised descriptors and that layer's embedding.
    """

    def __init__(self, state: State, layers: int) -> None:
        super().__init__(state)
        self.open_embedding(layers)

    def fit(self, victim: Predictor, pool: Graph | None) -> None:
        structures = [structure_of(query) for query in real_queries(victim)]
        self.learn_embedding(structures)
        shapes = self.standardise("shape", torch.cat([self._shapes(each) for each in structures]))
        self.state["direction"] = F.normalize(shapes, dim=2).mean(0)

    def scales(self, query: Query) -> Tensor:
        structure = structure_of(query)
        units = F.normalize(self.standardised("shape", self._shapes(structure)), dim=2)
        return ((1 - (units * self.state["direction"]).sum(2)) / 2)[torch.from_numpy(structure.groups)]

    def _shapes(self, structure: Structure) -> Tensor:
        embedded = self.embedding(structure, averaging(structure))
        descriptors = torch.from_numpy(structure.descriptors)[:, None].expand(-1, embedded.shape[1], -1)
        return torch.cat([descriptors, embedded], dim=2)


def known_rows(data: Dataset) -> Tensor:
    """Every row but the test set's, shuffled."""
    rows = data.rows_except(data.test)
    return rows[torch.randperm(len(rows))]


def real_queries(victim: Predictor) -> Iterator[Query]:
    """Batches of graphs, or single neighbourhoods as deep as the model."""
    data, known = victim.data, known_rows(victim.data)
    if data.task == "graph":
        size = min(GRAPHS_PER_QUERY, len(known) // 4 + 1)
        yield from (data.graph.take(rows).query() for rows in known[:GRAPHS].split(size))
        return
    traffic, edges = RealTraffic(data, victim.network.spec.layers), 0
    for row in known[:NEIGHBOURHOODS].tolist():
        yield (query := traffic.whole(row))
        if (edges := edges + query.edges.shape[1]) > EDGES:
            return
