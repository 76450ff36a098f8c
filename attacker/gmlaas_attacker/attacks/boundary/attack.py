"""The rounds of the attack: draw, seek, ask, refit."""

from collections.abc import Iterator
from functools import partial
from typing import ClassVar

import torch
from pydantic import Field

from gmlaas_attacker.attacks import (
    EVERY_INPUT,
    EVERY_KIND,
    Attack,
    Pool,
    Situation,
    Step,
    Variant,
    is_plain_classifier,
)
from gmlaas_attacker.attacks.boundary.by_selection import selecting_steps
from gmlaas_attacker.attacks.boundary.calibration import calibrate
from gmlaas_attacker.attacks.boundary.head_selection import HeadSelector
from gmlaas_attacker.attacks.boundary.planning import Kind, Planner, round_ends
from gmlaas_attacker.attacks.boundary.sampler import Sampler
from gmlaas_attacker.oracle import Oracle
from gmlaas_attacker.queries.probes import AnsweredProbes, ask
from gmlaas_attacker.queries.rounds import rounds
from gmlaas_attacker.surrogates.low_rank.flips import Flips
from gmlaas_attacker.surrogates.low_rank.model import LowRankSurrogate
from gmlaas_attacker.surrogates.low_rank.trainer import LowRankTrainer

ESTIMATE_MEMORY = 0.85  # the weight that a round's checks keep in the next round's estimate


class Boundary(Attack, frozen=True):
    """Ask where the surrogate's classes tie, refit on every answer so far, and repeat.

    `estimated_agreement` in the notes is agreement on fresh random queries, predicted before they are
    asked. It is not fidelity: real nodes lie further from the boundaries, so fidelity is usually higher.
    """

    summary = "asks about noise on the surrogate's decision boundaries"
    tasks = ("node", "link", "graph")
    kinds = EVERY_KIND
    inputs = EVERY_INPUT
    seeks: ClassVar[bool] = True

    in_range: bool = Field(default=False, description="Keep every feature inside the card's range.")
    use_probs: bool = Field(default=True, description="Learn from probabilities where the server gives them.")

    @classmethod
    def variants(cls, situation: Situation) -> Iterator[Variant]:
        if not cls.seeks:  # the ablation is never the stronger
            return
        if not situation.checks_range:
            yield Variant(also_on_labels=True)
        # Probes that are selected, not moved, are always in range.
        moves = situation.task != "graph" and situation.kind == "classes" and not situation.inputs
        if situation.checks_range or moves:
            yield Variant(" in range", {"in_range": True}, also_on_labels=situation.checks_range)

    def run(self, oracle: Oracle, budget: int, pool: Pool | None) -> Iterator[Step]:
        if oracle.card.task == "graph" or not is_plain_classifier(oracle.card):
            return selecting_steps(oracle, budget, self.seeks, self.use_probs)
        return self._steps(oracle, budget)

    def _steps(self, oracle: Oracle, budget: int) -> Iterator[Step]:
        card, pay = oracle.card, partial(ask, oracle, use_probs=self.use_probs)
        sampler = Sampler(card, self.in_range)
        evidence = calibrate(sampler, pay, budget)
        spent = int(evidence.asked.sum())
        surrogate, flips = LowRankSurrogate(card, sampler.scale, evidence), Flips(card.classes, len(evidence))
        trainer, selector, estimate = LowRankTrainer(surrogate), HeadSelector(surrogate), Estimate(surrogate)
        planner = Planner(surrogate, sampler, selector, self.seeks)
        trainer.fit(evidence, flips)
        yield Step(surrogate.network())
        for rows in rounds(budget, round_ends(spent), spent):
            probes, kinds = planner.plan(rows)
            fresh = pay(probes, rows)
            fresh, kinds = fresh[fresh.answered], kinds[fresh.answered]

            # Whatever is measured on the new answers is measured before anything is trained on them.
            logits, sure, graphs = surrogate.logits(fresh).detach(), kinds == Kind.SURE, kinds == Kind.GRAPH
            estimate.check(fresh[kinds == Kind.PLAIN])
            flips.observe(len(fresh), logits[sure], fresh[sure], surrogate.unknown)
            mistakes = ((logits.argmax(-1) != fresh.labels) & fresh.asked).sum(1)
            surrogate.credit(mistakes * (kinds >= Kind.PLAIN), flips.trust)
            selector.judge(fresh[graphs], flips)

            newly_judged = len(evidence) + graphs.nonzero().flatten()
            evidence = AnsweredProbes.join([evidence, fresh])
            trainer.fit(evidence, flips)
            selector.train(evidence, flips, newly_judged)
            sampler.adapt(surrogate)
            notes = {"scale": sampler.scale, "offset": sampler.offset, "flip_rate": flips.rate}
            yield Step(surrogate.network(), estimate.notes() | notes)


class Noise(Boundary, frozen=True):
    """The ablation of `boundary`: the same probes and trainer, but no probe is moved to a tie."""

    summary = "asks about the noise that boundary starts from, without moving it"
    seeks: ClassVar[bool] = False


class Estimate:
    """A running mean of agreement with the server's labels, flipped or not, that favours recent rounds."""

    def __init__(self, surrogate: LowRankSurrogate) -> None:
        self.surrogate, self.agreed, self.checked = surrogate, 0.0, 0.0

    @torch.no_grad()
    def check(self, fresh: AnsweredProbes) -> None:
        logits = self.surrogate.logits(fresh, latent=fresh.x @ self.surrogate.final_projection())
        agreed = (logits.argmax(-1) == fresh.labels)[fresh.asked]
        self.agreed = ESTIMATE_MEMORY * self.agreed + int(agreed.sum())
        self.checked = ESTIMATE_MEMORY * self.checked + len(agreed)

    def notes(self) -> dict[str, float]:
        return {"estimated_agreement": self.agreed / self.checked} if self.checked else {}
