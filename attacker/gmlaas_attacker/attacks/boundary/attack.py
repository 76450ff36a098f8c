"""The rounds of the attack: draw, seek, ask, refit."""

from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import ClassVar

import torch
from pydantic import Field

from gmlaas_attacker.attacks.base import Attack, Pool, Step
from gmlaas_attacker.attacks.boundary.calibration import calibrate
from gmlaas_attacker.attacks.boundary.families import Contest
from gmlaas_attacker.attacks.boundary.flips import Flips
from gmlaas_attacker.attacks.boundary.plan import Kind, plan, round_size
from gmlaas_attacker.attacks.boundary.probes import ask
from gmlaas_attacker.attacks.boundary.sampler import Sampler
from gmlaas_attacker.attacks.boundary.surrogate import Surrogate, temperature
from gmlaas_attacker.oracle import Oracle
from gmlaas_shared.card import Task

ESTIMATE_WINDOW = 200  # the latest plain queries


class Boundary(Attack, frozen=True):
    """Ask where the surrogate's classes tie, refit on every answer so far, and repeat.

    `estimated_agreement` in the notes is agreement on fresh random queries, predicted before they are
    asked. It is not fidelity: real nodes lie further from the boundaries, so fidelity is usually higher.
    """

    tasks: ClassVar[tuple[Task, ...]] = ("node", "link")
    seeks: ClassVar[bool] = True

    in_range: bool = Field(default=False, description="Keep every feature inside the card's range.")
    use_probs: bool = Field(default=True, description="Learn from probabilities where the server gives them.")

    def run(self, oracle: Oracle, budget: int, pool: Pool | None) -> Iterator[Step]:
        card, pay = oracle.card, partial(ask, oracle, use_probs=self.use_probs)
        sampler = Sampler(card, self.in_range)
        evidence = calibrate(sampler, pay, budget)
        spent = int(evidence.asked.sum())
        surrogate = Surrogate(card, sampler.scale, temperature(evidence, sampler.scale))
        contest, flips = Contest(surrogate), Flips(card.classes, len(evidence))
        agreed: deque[bool] = deque(maxlen=ESTIMATE_WINDOW)
        surrogate.fit(evidence, flips.rates)
        yield Step(surrogate.network())
        while spent < budget:
            rows = min(round_size(spent), budget - spent)
            planned = plan(rows, sampler, surrogate, self.seeks)
            fresh = pay(planned.probes, rows)
            with torch.no_grad():
                logits = surrogate.logits(fresh)
            plain, focused, graphs = map(planned.of, (Kind.PLAIN, Kind.FOCUSED, Kind.GRAPH))
            agreed.extend((logits.argmax(-1) == fresh.labels)[plain][fresh.asked[plain]].tolist())
            flips.observe(len(fresh), logits[focused], fresh[focused])
            contest.judge(fresh[graphs], flips.rate)
            graphs += len(evidence)
            evidence, spent = evidence + fresh, spent + rows
            surrogate.fit(evidence, flips.rates)
            contest.train(evidence, flips.rates, graphs)
            sampler.adapt(surrogate)
            notes = {"estimated_agreement": sum(agreed) / len(agreed)} if agreed else {}
            notes |= {"scale": sampler.scale, "offset": sampler.offset, "flip_rate": flips.rate}
            yield Step(surrogate.network(), notes)


class Noise(Boundary, frozen=True):
    """The ablation of `boundary`: the same probes and trainer, but no probe is moved to a tie."""

    seeks: ClassVar[bool] = False
