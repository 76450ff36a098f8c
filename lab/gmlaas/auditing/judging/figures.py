"""From runs to figures: each level's best attack less its luck, its curve, and what a copy costs."""

from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean

from gmlaas.auditing.policies import Policy
from gmlaas.auditing.report import (
    LEVELS,
    MILESTONES,
    AttackResult,
    AuditOptions,
    Checkpoint,
    Figure,
    Level,
    Milestone,
    Price,
    VictimInfo,
)
from gmlaas_shared.card import Knowledge

TIE = 0.02  # two scores that are closer count as equal
SCORES = ("fidelity", "balanced", "accuracy")


def goal_of(options: AuditOptions, victim: VictimInfo) -> float:
    """The score from which a surrogate counts as a copy. Guessing must fall short of it."""
    return options.max_fidelity or next((m for m in MILESTONES if m > victim.guessing), 1.0)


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


class Runs:
    """The runs of one attack, with different seeds."""

    def __init__(self, trials: Sequence[AttackResult], victim: VictimInfo) -> None:
        self.name, self.knowledge, self.trials = trials[0].name, trials[0].knowledge, trials
        self._curves = [trial.checkpoints for trial in trials]
        everything = [point for curve in self._curves for point in curve]
        # With two classes, an attacker whose surrogates are mostly wrong only has to swap their answers.
        if (victim.kind, victim.classes) == ("classes", 2) and fmean(p.balanced for p in everything) < 0.5:
            self._curves = [[_swapped(point) for point in curve] for curve in self._curves]
        self._marks = sorted({point.queries for point in everything})
        # The best of many checkpoints is partly luck, which another run does not share.
        self._picked = [
            _at(curve, self._best_mark([other for other in self._curves if other is not curve] or [curve]))
            for curve in self._curves
        ]
        self.result = _mean(self._picked, max(point.queries for point in self._picked))

    def figure(self) -> Figure:
        best = fmean(max(point.balanced for point in curve) for curve in self._curves)
        return Figure(
            mean=self.result.balanced,
            runs=[point.balanced for point in self._picked],
            luck=best - self.result.balanced,
            margin=fmean(trial.margin for trial in self.trials),
        )

    def steps(self) -> list[Checkpoint]:
        """The mean of the runs up to its best, without the peaks that it does not keep."""
        start, end = max(curve[0].queries for curve in self._curves), self._best_mark(self._curves)
        means = [
            self._mean_at(self._curves, mark) for mark in self._marks if start <= mark <= max(start, end)
        ]
        for number in reversed(range(len(means) - 1)):
            lower = min(means[number : number + 2], key=lambda point: point.balanced)
            means[number] = lower.model_copy(update={"queries": means[number].queries})
        return means

    def queries_for(self, score: float) -> float:
        return next((step.queries for step in self.steps() if step.balanced >= score), float("inf"))

    def _best_mark(self, curves: Sequence[Sequence[Checkpoint]]) -> int:
        """The last of equals, since a run that has ended stays at its last score."""
        return max(reversed(self._marks), key=lambda mark: self._mean_at(curves, mark).balanced)

    def _mean_at(self, curves: Sequence[Sequence[Checkpoint]], queries: int) -> Checkpoint:
        return _mean([_at(curve, queries) for curve in curves], queries)


def _at(curve: Sequence[Checkpoint], queries: int) -> Checkpoint:
    return next((point for point in reversed(curve) if point.queries <= queries), curve[0])


def _mean(points: Sequence[Checkpoint], queries: int) -> Checkpoint:
    return Checkpoint(queries=queries, **{name: fmean(getattr(p, name) for p in points) for name in SCORES})


def _swapped(point: Checkpoint) -> Checkpoint:
    return Checkpoint(queries=point.queries, **{name: 1 - getattr(point, name) for name in SCORES})


def by_attack(trials: Iterable[AttackResult], victim: VictimInfo) -> list[Runs]:
    groups: dict[str, list[AttackResult]] = {}
    for trial in trials:
        if trial.checkpoints:
            groups.setdefault(trial.name, []).append(trial)
    return [Runs(group, victim) for group in groups.values()]


def by_level(trials: Sequence[AttackResult]) -> dict[Knowledge, list[AttackResult]]:
    """Anyone can run a data-free attack, and one who holds real data can run them all."""
    return {
        level: [t for t in trials if level == "real data" or t.knowledge in (level, "data-free")]
        for level in LEVELS
        if any(trial.knowledge == level for trial in trials)
    }


def leader_of(attacks: Sequence[Runs], goal: float) -> Runs:
    """The best attack. One that ran only once must be clearly better than one that was repeated."""

    def rank(attack: Runs) -> tuple[float, float]:
        score = min(attack.result.balanced, max(goal, *MILESTONES))  # attacks are stopped there
        was_repeated = len(attack.trials) > 1
        # A copy always counts, however narrowly it was made.
        return (score >= goal) + score + TIE * was_repeated, -attack.queries_for(goal)

    return max(attacks, key=rank)


def deciding(trials: Sequence[AttackResult], victim: VictimInfo, goal: float) -> set[str]:
    """The names of the attacks on which the levels' figures rest."""
    levels = (by_attack(usable, victim) for usable in by_level(trials).values())
    return {leader_of(attacks, goal).name for attacks in levels if attacks}


def levels_of(
    trials: Sequence[AttackResult], policy: Policy, options: AuditOptions, victim: VictimInfo
) -> dict[Knowledge, Level]:
    return {name: level_of(usable, policy, options, victim) for name, usable in by_level(trials).items()}


def level_of(
    trials: Sequence[AttackResult], policy: Policy, options: AuditOptions, victim: VictimInfo
) -> Level:
    goal, attacks = goal_of(options, victim), by_attack(trials, victim)
    leader = leader_of(attacks, goal) if attacks else None
    records = _records(attacks, leader) if leader else []
    milestones = []
    for score in sorted({*MILESTONES, goal}):
        step, name = next((record for record in records if record[0].balanced >= score), (None, None))
        price = price_of(step.queries, policy, options) if step else None
        milestones.append(Milestone(fidelity=score, attack=name, price=price))
    copies = [attack for attack in attacks if attack.result.balanced >= goal]
    return Level(
        fidelity=leader.result.fidelity if leader else None,
        attack=leader.name if leader else None,
        complete=bool(trials) and not any(trial.error for trial in trials),
        curve=[(step.queries, step.fidelity) for step, _ in records],
        milestones=milestones,
        balanced=leader.figure() if leader else None,
        steps=[step for step, _ in records],
        traced=[trial.traced for copy in copies for trial in copy.trials if trial.traced is not None],
    )


def _records(attacks: Sequence[Runs], leader: Runs) -> list[tuple[Checkpoint, str]]:
    """The steps that beat all cheaper ones, each with its attack. They end at the leader's figure."""
    records: list[tuple[Checkpoint, str]] = []
    steps = [(step, attack) for attack in attacks for step in attack.steps()] + [(leader.result, leader)]
    for step, attack in sorted(steps, key=lambda each: (each[0].queries, -each[0].balanced)):
        limit = min(attack.result, leader.result, key=lambda point: point.balanced)
        kept = step if step.balanced < limit.balanced else limit.model_copy(update={"queries": step.queries})
        if not records or kept.balanced > records[-1][0].balanced:
            records.append((kept, attack.name))
    return records


def priced_copies(levels: Mapping[Knowledge, Level], goal: float) -> dict[Knowledge, Checkpoint]:
    """The first copy that needs the least knowledge, and the first of the attacker who could buy labels."""
    copied = [name for name, level in levels.items() if level.breaks(goal)]
    firsts = {n: next(step for step in levels[n].steps if step.balanced >= goal) for n in copied}
    cheapest = next(iter(firsts.values()), None)
    return {
        n: step for n, step in firsts.items() if n == copied[0] or (n == "real data" and step != cheapest)
    }
