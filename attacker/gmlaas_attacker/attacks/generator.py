"""The trainable generators behind TRIDENT, StealGNN and `generator`."""

import math
from dataclasses import replace
from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat
from torch import Tensor, nn
from torch_geometric.utils import scatter

from gmlaas_attacker.attacks.cloning.synthetic import NODES, random_graphs
from gmlaas_attacker.attacks.learner import Synthesizer
from gmlaas_attacker.attacks.synthetic import (
    Anchors,
    Generated,
    draw_log_probs,
    node_count,
    random_pairs,
    undirected,
)
from gmlaas_shared.card import Card

Structure = Literal["cosine", "full", "vae"]
CODE = 128  # a narrower code lets the generator collapse onto a few classes
WIDTH = 256
VAE_DEGREE = 0.05  # at the start; neighbours blur what a pair says about its own ends
TANH_DEVIATION = 0.628  # of tanh on a standard normal
EDGE_GAIN = 1000  # edge logits must move by whole units at a rate that is tiny for the network's sake
EDIT_GAIN = 100  # as must edits
EDIT_CODE, EDIT_WIDTH = 8, 64
EDIT_SHARE = 0.5  # the most of a graph's nodes that may change, so that the generator cannot collapse
EDIT_LOGIT = -6.0  # of an added edge, at the start


class Generative(Synthesizer, frozen=True):
    """The settings of an attack that trains a generator."""

    generator_lr: NonNegativeFloat = 1e-5
    tau: float = Field(default=0.5, ge=-1, le=1)
    # Noise per feature, relative to the network's output. Without it, features stay near a surface of
    # CODE dimensions, and the victim's weights across that surface are never probed.
    skip: NonNegativeFloat = 1.0

    def generator(self, card: Card, structure: Structure) -> "Generator | Editor":
        return Editor(card, structure) if card.task == "graph" else Generator(self, card, structure)


class Generator(nn.Module):
    """Noise to a graph. Each node's features come from its own noise, through batch norm and tanh.

    Structures: `cosine` joins nodes whose features' cosine exceeds `tau`; `full` draws edges from a learned
    symmetric matrix; `vae` draws them as a graph autoencoder's decoder does, from the inner products of
    node codes with a learned mean and deviation, which also give the features.
    """

    def __init__(self, settings: Generative, card: Card, structure: Structure) -> None:
        super().__init__()
        self.settings, self.card, self.structure = settings, card, structure
        self.size = max(node_count(card, settings.query_rows(card)), 2)  # batch norm needs two rows
        self.body = nn.Sequential(
            nn.Linear(CODE, WIDTH),
            nn.ReLU(),
            nn.Linear(WIDTH, card.features, bias=False),
            nn.BatchNorm1d(card.features),
        )
        self.anchors = Anchors(card)
        if structure == "full":
            self.edge_bias = nn.Parameter(torch.zeros(self.size, self.size))
        if structure == "vae":
            self.mean, self.log_deviation = nn.Parameter(torch.zeros(CODE)), nn.Parameter(torch.zeros(CODE))

    def forward(self, rows: int) -> Generated:
        noise, nodes = torch.randn(self.size, CODE + self.card.features), node_count(self.card, rows)
        raw, logits = self._decode(noise, nodes)
        if logits is None:
            unit = F.normalize(raw.detach())
            adjacency = unit @ unit.T > self.settings.tau
        else:
            adjacency = logits.detach().sigmoid().bernoulli().bool()
        edge_index, pairs = undirected(adjacency), random_pairs(self.card, rows)

        def graph(raw: Tensor, logits: Tensor | None) -> Generated:
            x = self.settings.to_features(self.anchors(raw / TANH_DEVIATION), self.card)
            log_probs = None if logits is None else draw_log_probs(logits, adjacency)
            return Generated(x, edge_index, pairs=pairs, log_probs=log_probs)

        return replace(graph(raw, logits), again=lambda: graph(*self._decode(noise, nodes)))

    def _decode(self, noise: Tensor, nodes: int) -> tuple[Tensor, Tensor | None]:
        """Features in [-1, 1], and the edges' logits where edges are drawn."""
        codes, skip = noise[:, :CODE], self.settings.skip
        if self.structure == "vae":
            codes = codes * self.log_deviation.exp() + self.mean
        raw = (self.body(codes).add(noise[:, CODE:], alpha=skip)[:nodes] / math.hypot(1, skip)).tanh()
        if self.structure == "cosine":
            return raw, None
        if self.structure == "full":
            return raw, EDGE_GAIN * self.edge_bias[:nodes, :nodes] - math.log(self.size)
        return raw, codes[:nodes] @ codes[:nodes].T / math.sqrt(CODE) + math.log(VAE_DEGREE / self.size)


class Editor(nn.Module):
    """The generator for graph models. Its noise is a batch of random graphs, which it learns to edit.

    A network shifts the features of some nodes. One-hot rows stay so, with a straight-through gradient.
    `full` also adds edges, from a learned matrix over the nodes' places in their graph. `cosine` adds none:
    on one-hot rows it would only join the nodes of each label into a clique.
    """

    def __init__(self, card: Card, structure: Structure) -> None:
        super().__init__()
        self.card = card
        last = nn.Linear(EDIT_WIDTH, card.features, bias=False)
        nn.init.zeros_(last.weight)
        self.body = nn.Sequential(nn.Linear(2 * card.features + 1 + EDIT_CODE, EDIT_WIDTH), nn.Tanh(), last)
        self.edge_bias = nn.Parameter(torch.zeros(NODES[1], NODES[1])) if structure == "full" else None

    def forward(self, rows: int) -> Generated:
        drafts, (low, high) = random_graphs(rows, self.card), self.card.feature_range
        batch, span = drafts.owners, high - low or 1.0
        unit = (drafts.x - low) / span
        outline = [scatter(unit, batch, reduce="mean"), drafts.sizes.log()[:, None] - 3]
        inputs = torch.cat([unit, torch.cat([*outline, torch.randn(rows, EDIT_CODE)], 1)[batch]], 1)
        editable = torch.rand(len(batch)) < EDIT_SHARE * torch.rand(rows)[batch]
        edge_index, added = drafts.edge_index, None
        if (logits := self._edge_logits(batch)) is not None:
            added = logits.detach().sigmoid().bernoulli().bool()
            edge_index = undirected(added.index_put((*edge_index,), torch.tensor(True)))

        def graph() -> Generated:
            edited = unit + 2 * (EDIT_GAIN * self.body(inputs)).tanh() * editable[:, None]
            kept = (
                F.one_hot(edited.argmax(1), self.card.features)
                if (low, high) == (0, 1)
                else edited.clamp(0, 1)
            )
            x = low + span * (kept.detach() + (edited - edited.detach()))
            logits = self._edge_logits(batch)
            log_probs = None if logits is None or added is None else draw_log_probs(logits, added)
            return Generated(x, edge_index, batch=batch, log_probs=log_probs)

        return replace(graph(), again=graph)

    def _edge_logits(self, batch: Tensor) -> Tensor | None:
        if self.edge_bias is None:
            return None
        sizes = batch.bincount().tolist()
        within: Tensor = torch.block_diag(*(self.edge_bias[:size, :size] for size in sizes))
        return (EDGE_GAIN * within + EDIT_LOGIT).masked_fill(batch[:, None] != batch, -1e4)
