"""Choosing the surrogate's family by how well each one predicts answers that it has not yet seen."""

import copy

import torch
from torch import Tensor

from gmlaas_attacker.queries.probes import NODES, AnsweredProbes, Probes
from gmlaas_attacker.surrogates.low_rank.flips import Flips
from gmlaas_attacker.surrogates.low_rank.heads import LAYERS, Family, Head
from gmlaas_attacker.surrogates.low_rank.model import LowRankSurrogate
from gmlaas_attacker.surrogates.low_rank.trainer import HeadOptimiser, surprise
from gmlaas_attacker.surrogates.minibatch import batches, falling_rates

FAMILIES = [Family(arch, layers) for layers in (2, 3) for arch in LAYERS]
MEMORY = 0.97  # the share of a family's loss that is carried into the next round
# In nats. Deeper heads learn faster at first, which is no evidence about the victim.
HANDICAP_PER_LAYER = 12.0
LEAD_TO_TAKE_OVER = 8.0
CLEAR_LEAD = 20.0
PROBABILITIES_WORTH = 10  # in labels: they carry no sampling noise
STEPS, BATCH, RATE, DECAY = 6, 24, 0.02, 3.0


class HeadSelector:
    """One head per family, all trained alike on the surrogate's latent features, which they cannot move."""

    def __init__(self, surrogate: LowRankSurrogate) -> None:
        self.surrogate = surrogate
        self._heads = {}
        for family in FAMILIES:
            with torch.random.fork_rng([]):  # the same start, so that only the family differs
                self._heads[family] = Head(family, surrogate.card, surrogate.rank)
        self._optimiser = HeadOptimiser(list(self._heads.values()))
        self._losses = torch.zeros(len(FAMILIES))
        self._judged = torch.empty(0, dtype=torch.long)

    @property
    def decided(self) -> bool:
        first, second = self._marks().topk(2, largest=False).values
        return bool(second - first > CLEAR_LEAD)

    @torch.no_grad()
    def dispute(self, probes: Probes) -> Tensor:
        """How much the families still in the running disagree about each probe (Jensen-Shannon)."""
        probs = self._logits(probes).softmax(-1).movedim(0, -1)
        standing = -self._losses / 10
        # However far ahead the leader is, its closest rival gets an equal say.
        say = standing.minimum(standing.topk(2).values[1]).softmax(0)
        dispute: Tensor = torch.special.entr(probs @ say) - torch.special.entr(probs) @ say
        return dispute.sum((1, 2))

    @torch.no_grad()
    def judge(self, fresh: AnsweredProbes, flips: Flips) -> None:
        """Score every head on new answers, and hand the best to the surrogate if its lead is clear."""
        rate = torch.tensor(max(flips.rate, 0.02))  # never zero, so that one answer cannot decide
        losses = surprise(self._logits(fresh), self.surrogate.targets(fresh), rate).sum((1, 2))
        worth = 1 if self.surrogate.temperature is None else PROBABILITIES_WORTH
        self._losses = MEMORY * self._losses + worth * losses
        marks = self._marks()
        if marks[FAMILIES.index(self.surrogate.head.family)] - marks.min() > LEAD_TO_TAKE_OVER:
            self.surrogate.head = copy.deepcopy(self._heads[FAMILIES[marks.argmin()]])

    def train(self, evidence: AnsweredProbes, flips: Flips, newly_judged: Tensor) -> None:
        """Train on equal numbers of the judged probes and of any others."""
        self._judged = torch.cat([self._judged, newly_judged])
        if not len(self._judged):
            return
        judged = self._judged[batches(len(self._judged), BATCH, STEPS)]
        order = torch.cat([judged, batches(len(evidence), BATCH, STEPS)], 1)
        for index, rate in zip(order, falling_rates(STEPS, RATE, warm_up=1), strict=True):
            batch = evidence[index]
            losses = surprise(self._logits(batch), self.surrogate.targets(batch), flips.rates[index])
            losses.mean((1, 2)).sum().backward()
            self._optimiser.step(rate, DECAY / (NODES * len(self._judged)))

    def _logits(self, probes: Probes) -> Tensor:
        """`[families, probes, NODES, classes]`"""
        latent = probes.x @ self.surrogate.projection().detach()
        return torch.stack([self.surrogate.logits(probes, head, latent) for head in self._heads.values()])

    def _marks(self) -> Tensor:
        return self._losses + HANDICAP_PER_LAYER * torch.tensor([family.layers for family in FAMILIES])
