"""Whether the attacks work on this model at all. Where they do not, a policy that held has shown nothing."""

import math
from collections.abc import Iterator

from gmlaas.auditing.conclusions import levels_of
from gmlaas.auditing.policies import Policy
from gmlaas.auditing.report import Control, Options, Outcome, Subject
from gmlaas.auditing.suite import CEILING, plans_against
from gmlaas.auditing.workshop import Workshop
from gmlaas_shared.card import Knowledge

AMPLE = 10  # queries for each weight of a linear copy
STANDARD_ERRORS = 2  # above the majority's share, which the best of many checkpoints may reach by luck


def control(workshop: Workshop, given: Policy, outcome: Outcome, options: Options, goal: float) -> Control:
    """Attack the model without defenses or budget, at each level that made no copy under the given policy.

    A copy under a candidate is no proof that the attacks work: false answers can steer one there by luck.
    """
    subject, bare = workshop.subject, given.bare()
    unproven = [name for name, level in outcome.levels.items() if not level.breaks(goal)]
    if not unproven:
        return Control()
    plans = plans_against(bare, subject, options)
    if "real data" not in unproven:
        plans = [plan for plan in plans if plan.knowledge in ("data-free", *unproven)]
    levels = levels_of(workshop.trials(bare, plans), bare, options, subject.majority_fidelity)
    reached = {name: levels[name].fidelity or 0.0 for name in unproven}
    ceiling = None
    if reached.get("real data", goal) < goal:
        (fit,) = workshop.trials(bare, [CEILING])
        ceiling = max(fit.fidelity or 0.0, reached["real data"])
    failed = dict(_failures(reached, ceiling, subject, options.budget, goal))
    return Control(undefended=reached, ceiling=ceiling, failed=failed)


def _failures(
    reached: dict[Knowledge, float], ceiling: float | None, subject: Subject, horizon: int, goal: float
) -> Iterator[tuple[Knowledge, str]]:
    """Each level whose attacks fell short for a reason other than the horizon."""
    majority = subject.majority_fidelity
    luck = STANDARD_ERRORS * math.sqrt(majority * (1 - majority) / subject.test_items)
    for name, fidelity in reached.items():
        if fidelity - majority <= luck:  # which a goal close to the majority's share would not show
            yield name, "that is no better than a lucky guess"
        elif fidelity >= goal:
            continue
        elif ceiling is not None and ceiling < goal:
            yield name, "even with every answer outside the test set, no form of copy gets there"
        elif fidelity - majority < (goal - majority) / 3:
            yield name, "that is little better than guessing"
        elif horizon >= AMPLE * subject.features * subject.classes:
            yield name, "a model with so few features should take far fewer queries"
