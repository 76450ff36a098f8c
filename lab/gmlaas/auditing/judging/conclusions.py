"""From measurements to answers: each level's best attack, its price, a budget, and the recommendation."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from statistics import mean

from gmlaas.auditing.candidates import allows_lies
from gmlaas.auditing.policies import Policy
from gmlaas.auditing.report import (
    LEVELS,
    MILESTONES,
    AttackResult,
    AuditOptions,
    Gate,
    Level,
    Milestone,
    Point,
    PolicyResult,
    Price,
    VictimInfo,
)
from gmlaas_shared.card import Knowledge

TIE = 0.02  # in mean fidelity
AMPLE = 10  # queries for each weight of a linear surrogate
STANDARD_ERRORS = 2  # above the majority's share, which the best of many checkpoints may reach by luck


def goal_of(options: AuditOptions, majority: float) -> float:
    """The fidelity from which a surrogate counts as a copy. Guessing must fall short of it."""
    return options.max_fidelity or next((m for m in MILESTONES if m > majority), (1 + majority) / 2)


def price_of(queries: int, policy: Policy, options: AuditOptions) -> Price:
    def wait(keys: int) -> float | None:
        """Every key starts with a full burst, and all are refilled at once."""
        each = -(-queries // keys)
        if policy.budget is not None and each > policy.budget:
            return None
        return max(0, each - limit.burst) / limit.per_second if (limit := policy.limit) else 0

    return Price(
        queries=queries,
        dollars=queries * options.price / 1000,
        keys=-(-queries // (policy.budget or max(1, queries))),
        wait_seconds=wait(options.keys),
        one_key_wait_seconds=wait(1),
    )


def levels_of(
    trials: Sequence[AttackResult], policy: Policy, options: AuditOptions, majority: float
) -> dict[Knowledge, Level]:
    """Anyone can run a data-free attack, and one who holds real data can run them all."""
    levels = {}
    for level in (level for level in LEVELS if any(trial.knowledge == level for trial in trials)):
        usable = [t for t in trials if level == "real data" or t.knowledge in (level, "data-free")]
        records = _records(usable)
        milestones = []
        for fidelity in sorted({*MILESTONES, goal_of(options, majority)}):
            guessed = [((0, majority), "guessing")]
            first = next((record for record in guessed + records if record[0][1] >= fidelity), None)
            price = price_of(first[0][0], policy, options) if first else None
            milestones.append(Milestone(fidelity=fidelity, attack=first[1] if first else None, price=price))
        levels[level] = Level(
            fidelity=records[-1][0][1] if records else None,
            attack=records[-1][1] if records else None,
            complete=not any(trial.error for trial in usable),
            curve=[point for point, _ in records],
            milestones=milestones,
        )
    return levels


def _records(trials: Sequence[AttackResult]) -> list[tuple[Point, str]]:
    """The checkpoints that beat all cheaper ones, each with its attack."""
    records: list[tuple[Point, str]] = []
    points = [(point, trial.name) for trial in trials for point in trial.curve]
    for point, name in sorted(points, key=lambda each: (each[0][0], -each[0][1])):
        if not records or point[1] > records[-1][0][1]:
            records.append((point, name))
    return records


def borrowing(
    result: PolicyResult,
    policy: Policy,
    narrower: Mapping[str, Sequence[AttackResult]],
    options: AuditOptions,
    majority: float,
) -> PolicyResult:
    """An attack that did without something under a narrower policy can do without it under this one too."""
    borrowed = [
        trial.model_copy(update={"name": f"{trial.name}, as under “{name}”"})
        for name, trials in narrower.items()
        for trial in trials
        if not trial.error
    ]
    levels = levels_of([*result.trials, *borrowed], policy, options, majority)
    return result.model_copy(update={"levels": levels})


def control_failures(
    reached: dict[Knowledge, float], ceiling: float | None, victim: VictimInfo, horizon: int, goal: float
) -> Iterator[tuple[Knowledge, str]]:
    """Each level whose attacks fell short on the undefended model, for a reason other than the horizon.

    There, a policy that held has shown nothing.
    """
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


def doubting(result: PolicyResult, failed: Collection[Knowledge]) -> PolicyResult:
    levels = {n: level.model_copy(update={"proves": n not in failed}) for n, level in result.levels.items()}
    return result.model_copy(update={"levels": levels})


def aim_of(result: PolicyResult, options: AuditOptions, goal: float) -> Knowledge | None:
    """For a budget: the chosen level of knowledge or, if that made no copy, the next that did."""
    names = LEVELS[LEVELS.index(options.knowledge) :]
    return next((name for name in names if name in result.levels and result.levels[name].breaks(goal)), None)


def budget_for(result: PolicyResult, options: AuditOptions, goal: float) -> int | None:
    """A budget per key that leaves all keys together no more than the last checkpoint short of the goal.

    None if there is no level to aim at, and 0 if no budget is small enough.
    """
    if (name := aim_of(result, options, goal)) is None:
        return None
    each = max((queries for queries, fidelity in result.levels[name].curve if fidelity < goal), default=0)
    each //= options.keys
    return each - each % 10 if each >= 10 else each


def objection_to(result: PolicyResult, given: PolicyResult, options: AuditOptions) -> str | None:
    honest, before = result.benign[options.clients], given.benign[options.clients]
    if honest.flagged:
        return f"an honest key is flagged after {honest.served:,} of {honest.requests:,} requests"
    if honest.served < max(1, before.served):
        return f"an honest key gets {honest.served:,} of {honest.requests:,} requests answered"
    if honest.loss is not None and honest.loss > options.max_loss:
        return f"honest clients lose {100 * honest.loss:.1f} points of accuracy"
    if not all(level.complete for level in result.levels.values()):
        return "an attack on it did not finish"
    if result.lies and not allows_lies(options):
        return "some answers are false by design"
    return None


def recommend(results: Sequence[PolicyResult], options: AuditOptions, goal: float) -> PolicyResult:
    """The rule that the report states. With no acceptable policy, the given one stays."""
    fit = [result for result in results if not result.objection]
    if not (fit := [o for o in fit if o.levels[options.knowledge].holds(goal)] or fit):
        return results[0]
    scores = [mean(level.fidelity or 0 for level in result.levels.values()) for result in fit]
    best = [result for result, score in zip(fit, scores, strict=True) if score <= min(scores) + TIE]
    return min(best, key=lambda result: (result.lies, result.listing is not None, len(result.changes)))


def gate_of(given: PolicyResult, options: AuditOptions) -> Gate | None:
    if options.max_fidelity is None:
        return None
    level = given.levels[options.knowledge]
    if level.breaks(options.max_fidelity):
        return "exceeded"
    return "held" if level.holds(options.max_fidelity) else "undecided"
