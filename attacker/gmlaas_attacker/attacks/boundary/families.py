"""Choosing the surrogate's family by how well each one predicts answers that it has not yet seen."""

import copy

import torch
from torch import Tensor

from gmlaas_attacker.attacks.boundary.heads import LAYERS, Family, Head
from gmlaas_attacker.attacks.boundary.probes import NODES, Evidence
from gmlaas_attacker.attacks.boundary.surrogate import Surrogate, batches, head_optimiser, surprise, tune

FAMILIES = [Family(arch, layers) for layers in (2, 3) for arch in LAYERS]


class Contest:
    """One head per family, all trained alike on the surrogate's latent features, which they cannot move."""

    def __init__(self, surrogate: Surrogate) -> None:
        self.surrogate = surrogate
        self.heads = {family: Head(family, surrogate.card, surrogate.rank) for family in FAMILIES}
        self.optimisers = {family: head_optimiser(head) for family, head in self.heads.items()}
        self.losses = dict.fromkeys(FAMILIES, 0.0)
        self.graphs = torch.empty(0, dtype=torch.long)

    @torch.no_grad()
    def judge(self, fresh: Evidence, flip_rate: float) -> None:
        """Score every head on new answers, and hand the best to the surrogate if its lead is clear."""
        targets, rate = self.surrogate.targets(fresh), torch.tensor(max(flip_rate, 0.02))
        for family, head in self.heads.items():
            loss = surprise(self.surrogate.logits(fresh, head), targets, rate).sum()
            self.losses[family] = 0.97 * self.losses[family] + float(loss)
        best = min(self.losses, key=self.losses.__getitem__)
        if self.losses[self.surrogate.head.family] - self.losses[best] > 6:
            self.surrogate.adopt(copy.deepcopy(self.heads[best]))

    def train(self, evidence: Evidence, flip_rates: Tensor, new_graphs: Tensor) -> None:
        """Train on equal numbers of the judged probes, which now include `new_graphs`, and of any others."""
        self.graphs = torch.cat([self.graphs, new_graphs])
        if not len(self.graphs):
            return
        judged = self.graphs[batches(len(self.graphs), 24, 6)]
        projection = self.surrogate.projection().detach()
        for step, index in enumerate(torch.cat([judged, batches(len(evidence), 24, 6)], 1)):
            batch = evidence[index]
            latent, targets = batch.x @ projection, self.surrogate.targets(batch)
            for family, head in self.heads.items():
                optimiser = self.optimisers[family]
                tune(optimiser, 0.02 * (1 - step / 6), 3 / (NODES * len(self.graphs)))
                logits = self.surrogate.logits(batch, head, latent)
                surprise(logits, targets, flip_rates[index]).mean().backward()
                optimiser.step()
                optimiser.zero_grad()
