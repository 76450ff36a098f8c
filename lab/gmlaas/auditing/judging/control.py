"""Whether the attacks work on this model at all. Where they do not, a policy that held has shown nothing."""

import math
from collections.abc import Iterator

from gmlaas.auditing.report import VictimInfo
from gmlaas_shared.card import Knowledge

AMPLE = 10  # queries for each weight of a linear surrogate
STANDARD_ERRORS = 2  # above the majority's share, which the best of many checkpoints may reach by luck


def failures(
    reached: dict[Knowledge, float], ceiling: float | None, victim: VictimInfo, horizon: int, goal: float
) -> Iterator[tuple[Knowledge, str]]:
    """Each level whose attacks fell short for a reason other than the horizon."""
    majority = victim.majority_fidelity
    luck = STANDARD_ERRORS * math.sqrt(majority * (1 - majority) / victim.test_items)
    for name, fidelity in reached.items():
        if fidelity - majority <= luck:  # which a goal close to the majority's share would not show
            yield name, "that is no better than a lucky guess"
        elif fidelity >= goal:
            continue
        elif ceiling is not None and ceiling < goal:
            yield name, "even with every answer outside the test set, no form of surrogate gets there"
        elif fidelity - majority < (goal - majority) / 3:
            yield name, "that is little better than guessing"
        elif horizon >= AMPLE * victim.features * victim.classes:
            yield name, "a model with so few features should take far fewer queries"
