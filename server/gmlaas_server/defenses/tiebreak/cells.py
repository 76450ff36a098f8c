"""Cells: random hyperplanes divide the inputs, and the items of one cell share a coin.

So an item keeps its coin when its features are rounded or jittered, and near copies count once.
"""

import numpy as np
import torch

from gmlaas_server.defenses.base import State
from gmlaas_shared.datasets import Dataset
from gmlaas_shared.query import Floats, Ints, Query

PLANES = 24
ROUNDS = 2  # of messages, where edges count
DISTINCT = 0.5  # the share of the owner's nodes that must have a cell of their own, or else edges count
MAX_ROWS = 5000  # of the owner's data, by which the planes are placed


class Cells:
    """A node is placed by its features, a pair by the sum of its nodes' places, and a graph by their mean.

    In a graph, and where features are too few to tell nodes apart, an untrained GNN mixes in the neighbours.
    """

    def __init__(self, state: State, data: Dataset) -> None:
        arrays = {name: tensor.cpu().numpy() for name, tensor in state.items()}
        self._weights: Floats = arrays["weights"]  # [features, PLANES]
        self._centre: Floats = arrays["centre"]  # [PLANES]
        self._mixing: Floats = arrays["mixing"]  # [rounds, PLANES, PLANES]
        self._planes: Floats = arrays["planes"]  # [PLANES, PLANES]
        self._offsets: Floats = arrays["offsets"]  # [PLANES]
        if data.task != "graph":
            self._hosted = self._node_places(data.graph.query())

    def of(self, query: Query, rows: Ints) -> list[bytes]:
        sides = self.places(query, rows) @ self._planes > self._offsets
        return [cell.tobytes() for cell in np.packbits(sides, axis=1)]

    def places(self, query: Query, rows: Ints) -> Floats:
        if query.batch is not None:
            graphs = query if len(rows) == query.rows else query.take(rows)
            assert graphs.batch is not None
            sizes = np.bincount(graphs.batch)
            return np.asarray(
                np.add.reduceat(self._node_places(graphs), sizes.cumsum() - sizes) / sizes[:, None]
            )
        ids = next((ids for ids in (query.pairs, query.nodes, query.targets) if ids is not None), None)
        nodes = rows if ids is None else ids[..., rows]
        if query.x is None:
            places = self._hosted[nodes]
        elif len(self._mixing):
            places = self._node_places(query)[nodes]
        else:
            places = query.x[nodes] @ self._weights - self._centre
        return places if query.pairs is None else places[0] + places[1]

    def _node_places(self, query: Query) -> Floats:
        assert query.x is not None
        places: Floats = query.x @ self._weights - self._centre
        for mixing in self._mixing:
            sources, targets = torch.from_numpy(query.edges)
            # Never 0, so that the degree counts even where all features are equal.
            sent = torch.from_numpy(np.tanh(places + 0.5))
            received = torch.zeros_like(sent).index_add_(0, targets, sent[sources]).numpy()
            places = np.arcsinh(places + received @ mixing)
        return places


def fit_cells(data: Dataset) -> State:
    """Draw the planes, and move them to where the owner's items are."""
    known = data.rows_except(data.test).cpu()
    rows: Ints = known[torch.randperm(len(known))[:MAX_ROWS]].sort().values.numpy()
    x = data.x.cpu()
    spread = x.std(0, correction=0)
    # Every column has a say, whatever its unit. But noise in one that hardly varies must not.
    spread = spread.clamp(min=float(spread[spread > 0].median()) if spread.any() else 1)
    weights = torch.randn(x.shape[1], PLANES) / spread[:, None] / x.shape[1] ** 0.5
    state = {"weights": weights, "centre": x.mean(0) @ weights}
    own = data.graph.query()
    for rounds in (ROUNDS,) if data.task == "graph" else (0, ROUNDS):
        state["mixing"] = torch.randn(rounds, PLANES, PLANES) / PLANES**0.5
        state |= {"planes": torch.eye(PLANES), "offsets": torch.zeros(PLANES)}
        places = torch.from_numpy(Cells(state, data).places(own, rows)).float()
        state["planes"] = _even_planes(places)
        along = places @ state["planes"]
        state["offsets"] = along.mean(0) + along.std(0, correction=0) * torch.randn(PLANES) / 2
        if len(set(Cells(state, data).of(own, rows))) >= DISTINCT * len(rows):
            break
    return state


def _even_planes(places: torch.Tensor) -> torch.Tensor:
    """Planes that do not all follow the one direction in which these places vary most."""
    values, vectors = torch.linalg.eigh(places.T.cov(correction=0).double())
    whitening: torch.Tensor = vectors / (values.clamp(min=0) + 0.01 * values.max() + 1e-12).sqrt()
    planes: torch.Tensor = whitening @ vectors.T
    return planes.float()
