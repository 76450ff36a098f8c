"""From figures to advice: whether the attacks prove anything, a budget, and the recommendation."""

from collections.abc import Collection, Sequence
from statistics import fmean

from gmlaas.auditing.candidates import allows_lies
from gmlaas.auditing.judging.figures import TIE
from gmlaas.auditing.report import LEVELS, AuditOptions, Customer, Gate, Level, PolicyResult, VictimInfo
from gmlaas_shared.card import Knowledge


def why_attacks_fail(undefended: Level, victim: VictimInfo, horizon: int, goal: float) -> str | None:
    """Why these attacks, and not the horizon, are to blame for making no copy of the undefended model.

    A policy that holds against such attacks has shown nothing.
    """
    if undefended.balanced is None:
        return "they did not finish"
    score = undefended.balanced.mean
    if score - victim.guessing <= undefended.balanced.margin:  # which a low goal would not show
        return "that is no better than a lucky guess"
    if score >= goal:
        return None
    if score - victim.guessing < (goal - victim.guessing) / 3:
        return "that is little better than guessing"
    earlier = max((reached for queries, reached in undefended.line if queries <= horizon / 4), default=0)
    return "they have stopped improving" if score - earlier < TIE else None


def doubting(result: PolicyResult, failed: Collection[Knowledge]) -> PolicyResult:
    levels = {n: level.model_copy(update={"proves": n not in failed}) for n, level in result.levels.items()}
    return result.model_copy(update={"levels": levels})


def aim_of(result: PolicyResult, options: AuditOptions, goal: float) -> Knowledge | None:
    """For a budget: the chosen level of knowledge or, if that made no copy, the next that did."""
    names = LEVELS[LEVELS.index(options.knowledge) :]
    return next((name for name in names if name in result.levels and result.levels[name].breaks(goal)), None)


def budget_for(level: Level, keys: int, goal: float) -> int:
    """A budget per key that leaves all keys together no more than the last step short of the goal."""
    each = max((queries for queries, score in level.line if score < goal), default=0) // keys
    return each - each % 10 if each >= 10 else each


def harm_to(customers: Sequence[Customer], today: Sequence[Customer], max_loss: float) -> str | None:
    """How the worst-served client loses too much. What today's limits refuse is the owner's choice."""

    def excess(pair: tuple[Customer, Customer]) -> float:
        now, before = pair
        if before.over_limits and not now.changed:
            return (now.refused - before.over_limits) / now.items
        return now.loss - before.over_limits / before.items

    worst = max(zip(customers, today, strict=False), key=excess)  # the last may not have been sent
    if flagged := next((customer for customer in customers if customer.flagged), None):
        return f"it shuts out an honest customer ({flagged.name})"
    if excess(worst) <= max_loss:
        return None
    customer = worst[0]
    if customer.refused > customer.changed:
        refused = f"{customer.refused:,} of an honest customer's {customer.items:,} queries"
        return f"it refuses {refused} ({customer.name})"
    return f"an honest customer loses {100 * customer.loss:.1f} points of accuracy ({customer.name})"


def objection_to(result: PolicyResult, today: Sequence[Customer], options: AuditOptions) -> str | None:
    if harm := harm_to(result.customers, today, options.max_loss):
        return harm
    if not all(level.complete for level in result.levels.values()):
        return "an attack on it did not finish"
    if result.lies and not allows_lies(options):
        return "some answers are false by design"
    return None


def recommend(results: Sequence[PolicyResult], options: AuditOptions, goal: float) -> PolicyResult:
    """The rule that the docs state. With no acceptable policy, the given one stays."""

    def untraced(result: PolicyResult) -> int:
        return sum(level.breaks(goal) and not is_traced(level) for level in result.levels.values())

    fit = [result for result in results if not result.objection]
    if not (fit := [each for each in fit if each.levels[options.knowledge].holds(goal)] or fit):
        return results[0]
    scores = [fmean(level.score or 0 for level in result.levels.values()) for result in fit]
    best = [result for result, score in zip(fit, scores, strict=True) if score <= min(scores) + TIE]
    return min(
        best, key=lambda each: (each.lies, untraced(each), each.listing is not None, len(each.changes))
    )


def is_traced(level: Level) -> bool:
    """Whether most of its copies were."""
    return 2 * sum(level.traced) > len(level.traced)


def gate_of(given: PolicyResult, options: AuditOptions) -> Gate | None:
    if options.max_fidelity is None:
        return None
    level = given.levels[options.knowledge]
    if level.breaks(options.max_fidelity):
        return "exceeded"
    return "held" if level.holds(options.max_fidelity) else "undecided"
