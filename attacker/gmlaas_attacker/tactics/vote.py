"""Voting away a defense's randomness."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from pydantic import Field, PositiveInt

from gmlaas_attacker.answers import has_guesses
from gmlaas_attacker.attacks import Pool, Situation, Variant
from gmlaas_attacker.oracle import Oracle
from gmlaas_attacker.queries.columns import coded
from gmlaas_attacker.queries.targets import wanted_of
from gmlaas_attacker.tactics.base import Tactic
from gmlaas_attacker.tactics.relay import Relay, owners_of
from gmlaas_attacker.transports.splitting import node_groups, part_of
from gmlaas_shared.query import Answer, Ints, Query

AUDITED = 0.05  # of the graphs of a server that seems honest, besides the first in each request
NOISY = 0.1  # the share of recent audits that must disagree
MEMORY = 0.8  # per request
TOLERANCE = 1e-2


class Vote(Tactic, frozen=True):
    """Ask about copies with slightly shrunken features, which a keyed defense takes for new items.

    A row is settled when one label leads by `lead` votes, and its probabilities are the median of that
    label's copies. Copies cost queries, so it audits a few rows, and votes only while those disagree.
    Values and several labels take the median of all `copies`. Coded columns cannot be shrunk.
    """

    summary = "repeats each query and takes the commonest answer"

    method: str = Field(default="boundary", description="The attack to run.")
    rows: PositiveInt | None = Field(default=1000, description="In a request.")
    copies: PositiveInt = Field(default=7, description="Of a row, at most.")
    lead: PositiveInt = Field(default=2, description="The lead in votes that settles a row.")
    jitter: float = Field(default=1e-4, gt=0, lt=1, description="The largest relative change to a feature.")

    @classmethod
    def variants(cls, situation: Situation) -> Iterator[Variant]:
        if situation.randomised:
            yield Variant(settings={"settings": {"in_range": True} if situation.checks_range else {}})

    def relay(self, oracle: Oracle, budget: int, pool: Pool | None) -> Relay:
        return VoteRelay(oracle, budget, self)


class VoteRelay(Relay):
    def __init__(self, oracle: Oracle, budget: int, settings: Vote) -> None:
        super().__init__(oracle, budget, settings.rows)
        self._vote, self._audited, self._differed = settings, 0.0, 0.0
        self._jitter = settings.jitter * ~coded(self.card.categories, self.card.features)

    def send(self, request: Query) -> Answer | None:
        if (first := self.pay(request)) is None or has_guesses(first):
            return first
        groups, everyone = node_groups(request), np.arange(request.rows)
        owners = owners_of(request, groups)
        # `[copies, rows, classes]`, not a number where a copy was not asked.
        ballots = np.full((self._vote.copies + 1, request.rows, self.card.classes), np.nan, np.float32)
        ballots[0] = self._scores(first)

        def ask_again(rows: Ints) -> Ints:
            rows, copy = part_of(request, np.isin(groups, owners[rows]))
            assert copy.x is not None
            x = copy.x * (1 - self._jitter * torch.rand(copy.x.shape)).numpy()
            if not len(rows) or (answer := self.pay(replace(copy, x=x))) is None or has_guesses(answer):
                return rows[:0]
            cast = np.isfinite(ballots[:, rows, 0]).sum(0)
            ballots[cast.clip(max=self._vote.copies), rows] = self._scores(answer)
            return rows

        audit = ask_again(torch.randperm(request.rows)[: 1 + int(AUDITED * request.rows)].numpy())
        unit = 1 if first.values is None else np.abs(first.values).mean(0)
        differ = (np.abs(ballots[0, audit] - ballots[1, audit]) > TOLERANCE * unit).any(1)
        self._audited = MEMORY * self._audited + len(audit)
        self._differed = MEMORY * self._differed + differ.sum()
        while self._differed > NOISY * self._audited:
            if not len(ask_again(everyone[self._unsettled(ballots)])):
                break
        if self.card.kind == "values":
            return Answer(np.nanmedian(ballots, 0))
        if self.card.kind == "labels":
            scores = np.nanmedian(ballots, 0)
            labels = np.where(scores == 0.5, first.labels, scores > 0.5)
            return Answer(labels, None if first.probs is None else scores)
        winners = _winners(ballots)
        labels = (winners.sum(0) + np.nanmean(ballots, 0) / 2 + winners[0] / 4).argmax(1)
        agrees = winners[:, everyone, labels, None]
        agreeing = np.where(agrees, ballots, np.nan)
        probs = np.nanmedian(agreeing, 0)
        return Answer(labels, None if first.probs is None else probs / probs.sum(1, keepdims=True))

    def _unsettled(self, ballots: np.ndarray) -> np.ndarray:
        votes = np.sort(_winners(ballots).sum(0))
        unsettled: np.ndarray = votes.sum(1) < self._vote.copies
        if self.card.kind == "classes":
            unsettled &= votes[:, -1] - votes[:, -2] < self._vote.lead
        return unsettled

    def _scores(self, answer: Answer) -> np.ndarray:
        return wanted_of(answer, self.card).numpy()


def _winners(ballots: np.ndarray) -> np.ndarray:
    """Each ballot's vote, one-hot."""
    return np.asarray((np.arange(ballots.shape[2]) == ballots.argmax(2)[..., None]) & np.isfinite(ballots))
