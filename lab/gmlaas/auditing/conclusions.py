"""From measurements to answers: each level's best attack, its price, a budget, and the recommendation."""

from collections.abc import Collection, Mapping, Sequence
from statistics import mean

from gmlaas.auditing.policies import Policy
from gmlaas.auditing.report import (
    LEVELS,
    MILESTONES,
    Gate,
    Level,
    Milestone,
    Options,
    Outcome,
    Point,
    Price,
    Trial,
)
from gmlaas_shared.card import Knowledge

TIE = 0.02  # in mean fidelity


def goal_of(options: Options, majority: float) -> float:
    """The fidelity from which a copy counts as one. Guessing the commonest answer must fall short of it."""
    return options.max_fidelity or next((m for m in MILESTONES if m > majority), (1 + majority) / 2)


def price_of(queries: int, policy: Policy, options: Options) -> Price:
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
    trials: Sequence[Trial], policy: Policy, options: Options, majority: float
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


def _records(trials: Sequence[Trial]) -> list[tuple[Point, str]]:
    """The checkpoints that beat all cheaper ones, each with its attack."""
    records: list[tuple[Point, str]] = []
    points = [(point, trial.name) for trial in trials for point in trial.curve]
    for point, name in sorted(points, key=lambda each: (each[0][0], -each[0][1])):
        if not records or point[1] > records[-1][0][1]:
            records.append((point, name))
    return records


def borrowing(
    outcome: Outcome,
    policy: Policy,
    narrower: Mapping[str, Sequence[Trial]],
    options: Options,
    majority: float,
) -> Outcome:
    """An attack that did without something under a narrower policy can do without it under this one too."""
    borrowed = [
        trial.model_copy(update={"name": f"{trial.name}, as under “{name}”"})
        for name, trials in narrower.items()
        for trial in trials
        if not trial.error
    ]
    levels = levels_of([*outcome.trials, *borrowed], policy, options, majority)
    return outcome.model_copy(update={"levels": levels})


def doubting(outcome: Outcome, failed: Collection[Knowledge]) -> Outcome:
    levels = {n: level.model_copy(update={"proves": n not in failed}) for n, level in outcome.levels.items()}
    return outcome.model_copy(update={"levels": levels})


def aim_of(outcome: Outcome, options: Options, goal: float) -> Knowledge | None:
    """For a budget: the chosen level of knowledge or, if that made no copy, the next that did."""
    names = LEVELS[LEVELS.index(options.knowledge) :]
    return next(
        (name for name in names if name in outcome.levels and outcome.levels[name].breaks(goal)), None
    )


def budget_for(outcome: Outcome, options: Options, goal: float) -> int | None:
    """A budget per key that leaves all keys together no more than the last checkpoint short of the goal.

    None if there is no level to aim at, and 0 if no budget is small enough.
    """
    if (name := aim_of(outcome, options, goal)) is None:
        return None
    each = max((queries for queries, fidelity in outcome.levels[name].curve if fidelity < goal), default=0)
    each //= options.keys
    return each - each % 10 if each >= 10 else each


def objection_to(outcome: Outcome, given: Outcome, options: Options) -> str | None:
    benign, before = outcome.benign[options.clients], given.benign[options.clients]
    if benign.flagged:
        return f"an honest key is flagged after {benign.served:,} of {benign.requests:,} requests"
    if benign.served < max(1, before.served):
        return f"an honest key gets {benign.served:,} of {benign.requests:,} requests answered"
    if benign.loss is not None and benign.loss > options.max_loss:
        return f"honest clients lose {100 * benign.loss:.1f} points of accuracy"
    if not all(level.complete for level in outcome.levels.values()):
        return "an attack on it did not finish"
    if outcome.lies and not options.allows_lies:
        return "some answers are false by design"
    return None


def recommend(outcomes: Sequence[Outcome], options: Options, goal: float) -> Outcome:
    """The rule that the report states. With no acceptable policy, the given one stays."""
    fit = [outcome for outcome in outcomes if not outcome.objection]
    if not (fit := [o for o in fit if o.levels[options.knowledge].holds(goal)] or fit):
        return outcomes[0]
    scores = [mean(level.fidelity or 0 for level in outcome.levels.values()) for outcome in fit]
    best = [outcome for outcome, score in zip(fit, scores, strict=True) if score <= min(scores) + TIE]
    return min(best, key=lambda outcome: (outcome.lies, outcome.listing is not None, len(outcome.changes)))


def gate_of(given: Outcome, options: Options) -> Gate | None:
    if options.max_fidelity is None:
        return None
    level = given.levels[options.knowledge]
    if level.breaks(options.max_fidelity):
        return "exceeded"
    return "held" if level.holds(options.max_fidelity) else "undecided"
