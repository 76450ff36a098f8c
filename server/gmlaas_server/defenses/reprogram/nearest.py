"""Calibrated nearest-neighbour similarity: no noise within reach of real data, and all of it beyond."""

import numpy as np
import torch
import torch.nn.functional as F
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from gmlaas_server.defense_parts.finetuning import part, prefixed
from gmlaas_server.defense_parts.structure import Structure, structure_of
from gmlaas_server.defenses.base import State
from gmlaas_server.defenses.reprogram.critic import Critic, fakes
from gmlaas_server.defenses.reprogram.embedding import averaging, group_means
from gmlaas_server.defenses.reprogram.similarity import FLOOR, Similarity, known_rows, real_queries
from gmlaas_server.inference.predictor import Predictor
from gmlaas_shared.graphs.tensors import Graph
from gmlaas_shared.query import Floats, Query

COMPONENTS = 7
KEPT_GRAPHS, KEPT_NODES = 768, 256  # real ones, that distances are measured to
SAMPLE = 4096  # nodes that the components and the threshold are taken from
EMBEDDING_LAYERS = 2
FAR = 1.5  # times the largest distance of a real node
RAMP = 0.1  # the noise is whole this far past the threshold


class NearestNode(Similarity):
    """For node and link models: the mean distance of a connected component's nodes to the nearest real ones.

    One node far beyond every real one is enough. The component's shape plays no part, since a client may
    cut a neighbourhood as it likes.
    """

    def __init__(self, state: State, false_alarms: float) -> None:
        super().__init__(state)
        # Each column is one distance, on real data that was not kept. They share the false alarms.
        if (held_out := self.state.get("distances")) is not None:
            level = 1 - false_alarms / held_out.shape[1]
            self._thresholds = held_out.quantile(level, 0, interpolation="higher") + FLOOR

    def fit(self, victim: Predictor, pool: Graph | None) -> None:
        data = victim.data
        x = data.x[known_rows(data) if data.task == "node" else torch.randperm(len(data.x))]
        self._learn_projection(x := x[: 2 * SAMPLE].cpu())
        nodes = self.standardise("node", self._summaries(x.numpy()))
        self.state["nodes"] = kept = _cover(nodes[::2], KEPT_NODES)
        self.state["distances"] = _nearest(nodes[1::2], kept)[:, None]

    def scales(self, query: Query) -> Tensor | None:
        assert query.x is not None
        distances = _nearest(self.standardised("node", self._summaries(query.x)), self.state["nodes"])
        if (ratios := distances / self._thresholds).max() <= 1:
            return None
        edges = coo_array((np.ones(query.edges.shape[1]), query.edges), (len(ratios),) * 2)
        groups = connected_components(edges, directed=False)[1]
        means = np.bincount(groups, ratios.numpy()) / np.bincount(groups)
        far = (distances > FAR * (self.state["distances"].max() + FLOOR)).numpy()
        means[groups[far]] = np.inf  # or real rows could be added to bring any mean down
        return _ramp(torch.from_numpy(means[groups]).float())

    def _learn_projection(self, x: Tensor) -> None:
        ranges = (x.amax(0) - x.amin(0)).clamp(min=FLOOR * float(x.abs().mean()) + 1e-9)
        axes = torch.pca_lowrank(x / ranges, min(COMPONENTS, *x.shape), niter=4)[2]
        self.state["projection"] = F.pad(axes / ranges[:, None], (0, 1), value=1 / len(axes))  # and the mean

    def _summaries(self, x: Floats) -> Tensor:
        """Principal components; then density, sign and size, which tell noise from sparse rows."""
        projected, size = x @ self.state["projection"].numpy(), np.sqrt(np.vecdot(x, x) / x.shape[1]) + 1e-9
        others = [projected[:, -1] / size, x.min(1) / size, np.log(size)]
        return torch.from_numpy(np.column_stack([projected[:, :-1], *others]))


class NearestGraph(NearestNode):
    """For graph models, the largest of three measures: that distance, with each node's degree; the distance
    to the nearest real graph, by descriptors, learned embedding and mean node; and a `Critic` of the same.
    """

    def __init__(self, state: State, false_alarms: float) -> None:
        super().__init__(state, false_alarms)
        self.open_embedding(EMBEDDING_LAYERS)
        if state:
            self._critic = Critic(self.state["graphs"].shape[1]).requires_grad_(False)
            self._critic.load_state_dict(part("critic", self.state))

    def fit(self, victim: Predictor, pool: Graph | None) -> None:
        queries = list(real_queries(victim))
        self.learn_embedding(structures := [structure_of(query) for query in queries])
        x = torch.cat([torch.from_numpy(query.x) for query in queries])
        self._learn_projection(x[torch.randperm(len(x))[:SAMPLE]])
        raw = [self._nodes(*pair) for pair in zip(queries, structures, strict=True)]
        nodes = self.standardise("node", torch.cat(raw)).split([len(each) for each in raw])
        pairs = list(zip(nodes, structures, strict=True))
        graphs = self.standardise("graph", torch.cat([self._graphs(*pair) for pair in pairs])).asinh()
        self.state |= {"graphs": graphs[:KEPT_GRAPHS], "nodes": _cover(torch.cat(nodes[::2]), KEPT_NODES)}
        # Each half of the graphs is measured against nodes kept from the other half.
        kept = _cover(torch.cat(nodes[1::2]), KEPT_NODES), self.state["nodes"]
        by_node = [group_means(_nearest(own, kept[i % 2]), each) for i, (own, each) in enumerate(pairs)]
        by_graph = torch.cdist(graphs, self.state["graphs"]).fill_diagonal_(torch.inf).amin(1)
        critic = Critic(graphs.shape[1])
        odds = critic.learn(graphs, torch.cat([self._measures(each)[1] for each in fakes(victim.data, pool)]))
        self.state |= prefixed("critic", critic.state_dict())
        self.state["distances"] = torch.stack([torch.cat(by_node), by_graph, F.softplus(odds)], dim=1)

    def scales(self, query: Query) -> Tensor | None:
        scales = _ramp(self.unlikeness(query))
        return None if scales is None else scales[torch.from_numpy(query.batch)]

    def unlikeness(self, query: Query) -> Tensor:
        """For each graph, the largest measure as a multiple of its threshold."""
        by_node, graphs = self._measures(query)
        measures = [by_node, _nearest(graphs, self.state["graphs"]), F.softplus(self._critic(graphs).mean(1))]
        return (torch.stack(measures, dim=1) / self._thresholds).amax(1)

    def _measures(self, query: Query) -> tuple[Tensor, Tensor]:
        structure = structure_of(query)
        nodes = self.standardised("node", self._nodes(query, structure))
        graphs = self.standardised("graph", self._graphs(nodes, structure)).asinh()  # shortens long tails
        return group_means(_nearest(nodes, self.state["nodes"]), structure), graphs

    def _nodes(self, query: Query, structure: Structure) -> Tensor:
        assert query.x is not None
        return torch.column_stack([self._summaries(query.x), torch.from_numpy(structure.degrees).log1p()])

    def _graphs(self, nodes: Tensor, structure: Structure) -> Tensor:
        # Products say how features go with degree, and with the neighbours' features.
        neighbours = averaging(structure)
        products = torch.cat([nodes, nodes * nodes[:, -1:], nodes * (neighbours @ nodes)], 1)
        embedded = self.embedding(structure, neighbours).mean(1)
        return torch.cat(
            [torch.from_numpy(structure.descriptors), embedded, group_means(products, structure)], 1
        )


def _ramp(ratios: Tensor) -> Tensor | None:
    return ((ratios[:, None] - 1) / RAMP).clamp(0, 1) if ratios.max() > 1 else None


def _nearest(points: Tensor, kept: Tensor) -> Tensor:
    lengths = kept.square().sum(1)  # `cdist` takes twice as long
    nearest = torch.cat([lengths.addmm(some, kept.T, alpha=-2).amin(1) for some in points.split(SAMPLE)])
    return (nearest + points.square().sum(1)).relu_().sqrt_()


def _cover(points: Tensor, count: int) -> Tensor:
    """Up to `count` points, each drawn with odds that grow with its distance from those before."""
    points = points[torch.randperm(len(points))[: 100 * count]]
    chosen, gaps = [0], (points - points[0]).square().sum(1)
    while len(chosen) < count and gaps.max() > 1e-6:
        chosen.append(int(gaps.multinomial(1)))
        gaps = gaps.minimum((points - points[chosen[-1]]).square().sum(1))
    return points[chosen]
