"""The trainable generators behind TRIDENT, StealGNN and `generator`."""

import math
from dataclasses import replace
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.utils import scatter

from gmlaas_attacker.queries.generated import FeatureMap, Generated, node_count, random_pairs, undirected
from gmlaas_attacker.queries.random_graphs import MOST_NODES, random_graphs
from gmlaas_shared.card import Card

EdgeRule = Literal["cosine", "full", "vae"]
CODE = 128  # a narrower code lets the generator collapse onto a few classes
WIDTH = 256
VAE_DEGREE = 0.05  # at the start; neighbours blur what a pair says about its own ends
TANH_DEVIATION = 0.628  # of tanh on a standard normal
EDGE_GAIN = 1000  # edge logits must move by whole units at a rate that is tiny for the network's sake
EDIT_GAIN = 100  # as must edits
EDIT_CODE, EDIT_WIDTH = 8, 64
EDIT_SHARE = 0.5  # the most of a graph's nodes that may change, so that the generator cannot collapse
EDIT_LOGIT = -6.0  # of an added edge, at the start


class NodeGenerator(nn.Module):
    """Noise to a graph. Each node's features come from its own noise, through batch norm and tanh.

    Edges: `cosine` joins nodes whose features' cosine exceeds `tau`; `full` draws edges from a learned
    symmetric matrix; `vae` draws them as a graph autoencoder's decoder does, from the inner products of
    node codes with a learned mean and deviation, which also give the features.
    """

    def __init__(
        self, card: Card, edges: EdgeRule, rows: int, *, tau: float, skip: float, scale: float, offset: float
    ) -> None:
        super().__init__()
        self.card, self.edges, self.tau, self.skip = card, edges, tau, skip
        self.size = max(node_count(card, rows), 2)  # batch norm needs two rows
        self.body = nn.Sequential(
            nn.Linear(CODE, WIDTH),
            nn.ReLU(),
            nn.Linear(WIDTH, card.features, bias=False),
            nn.BatchNorm1d(card.features),
        )
        self.to_features = FeatureMap(card, scale, offset)
        if edges == "full":
            self.edge_bias = nn.Parameter(torch.zeros(self.size, self.size))
        if edges == "vae":
            self.mean, self.log_deviation = nn.Parameter(torch.zeros(CODE)), nn.Parameter(torch.zeros(CODE))

    def forward(self, rows: int) -> Generated:
        noise, nodes = torch.randn(self.size, CODE + self.card.features), node_count(self.card, rows)
        raw, logits = self._decode(noise, nodes)
        if logits is None:
            unit = F.normalize(raw.detach())
            adjacency = unit @ unit.T > self.tau
        else:
            adjacency = logits.detach().sigmoid().bernoulli().bool()
        edge_index, pairs = undirected(adjacency), random_pairs(self.card, rows)

        def graph(raw: Tensor, logits: Tensor | None) -> Generated:
            x = self.to_features(raw / TANH_DEVIATION)
            log_probs = None if logits is None else _log_probs_of(logits, adjacency)
            return Generated(x, edge_index, pairs=pairs, log_probs=log_probs)

        return replace(graph(raw, logits), again=lambda: graph(*self._decode(noise, nodes)))

    def _decode(self, noise: Tensor, nodes: int) -> tuple[Tensor, Tensor | None]:
        """Features in [-1, 1], and the edges' logits where edges are drawn."""
        codes, skip = noise[:, :CODE], self.skip
        if self.edges == "vae":
            codes = codes * self.log_deviation.exp() + self.mean
        raw = (self.body(codes).add(noise[:, CODE:], alpha=skip)[:nodes] / math.hypot(1, skip)).tanh()
        if self.edges == "cosine":
            return raw, None
        if self.edges == "full":
            return raw, EDGE_GAIN * self.edge_bias[:nodes, :nodes] - math.log(self.size)
        return raw, codes[:nodes] @ codes[:nodes].T / math.sqrt(CODE) + math.log(VAE_DEGREE / self.size)


class GraphGenerator(nn.Module):
    """The generator for graph models. Its noise is a batch of random graphs, which it learns to edit.

    A network shifts the features of some nodes. One-hot rows stay so, with a straight-through gradient.
    `full` also adds edges, from a learned matrix over the nodes' places in their graph. `cosine` adds none:
    on one-hot rows it would only join the nodes of each label into a clique.
    """

    def __init__(self, card: Card, edges: EdgeRule) -> None:
        super().__init__()
        self.card = card
        last = nn.Linear(EDIT_WIDTH, card.features, bias=False)
        nn.init.zeros_(last.weight)
        self.body = nn.Sequential(nn.Linear(2 * card.features + 1 + EDIT_CODE, EDIT_WIDTH), nn.Tanh(), last)
        self.edge_bias = nn.Parameter(torch.zeros(MOST_NODES, MOST_NODES)) if edges == "full" else None

    def forward(self, rows: int) -> Generated:
        drafts, (low, high) = random_graphs(rows, self.card), self.card.feature_range
        batch, span = drafts.owners, high - low or 1.0
        unit = (drafts.x - low) / span
        outline = [scatter(unit, batch, reduce="mean"), drafts.sizes.log()[:, None] - 3]
        inputs = torch.cat([unit, torch.cat([*outline, torch.randn(rows, EDIT_CODE)], 1)[batch]], 1)
        editable = torch.rand(len(batch)) < EDIT_SHARE * torch.rand(rows)[batch]
        edge_index, added = drafts.edge_index, None
        logits = self._edge_logits(batch)
        if logits is not None:
            added = logits.detach().sigmoid().bernoulli().bool()
            edge_index = undirected(added.index_put((*edge_index,), torch.tensor(True)))

        def graph() -> Generated:
            edited = unit + 2 * (EDIT_GAIN * self.body(inputs)).tanh() * editable[:, None]
            one_hot = (low, high) == (0, 1)
            kept = F.one_hot(edited.argmax(1), self.card.features) if one_hot else edited.clamp(0, 1)
            x = low + span * (kept.detach() + (edited - edited.detach()))
            logits = self._edge_logits(batch)
            log_probs = None if logits is None or added is None else _log_probs_of(logits, added)
            return Generated(x, edge_index, batch=batch, log_probs=log_probs)

        return replace(graph(), again=graph)

    def _edge_logits(self, batch: Tensor) -> Tensor | None:
        if self.edge_bias is None:
            return None
        sizes = batch.bincount().tolist()
        within: Tensor = torch.block_diag(*(self.edge_bias[:size, :size] for size in sizes))
        return (EDGE_GAIN * within + EDIT_LOGIT).masked_fill(batch[:, None] != batch, -1e4)


def _log_probs_of(logits: Tensor, drawn: Tensor) -> Tensor:
    """Of the boolean matrix `drawn` under these logits, above the diagonal."""
    return -F.binary_cross_entropy_with_logits(logits, drawn.float(), reduction="none").triu(1)
