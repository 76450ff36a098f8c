"""The order of an audit: the given policy and its candidates, then budgets, then the control."""

from functools import cached_property

from gmlaas.auditing.candidates import base_of, candidates_of
from gmlaas.auditing.judging import conclusions
from gmlaas.auditing.measuring.measurer import Measurer
from gmlaas.auditing.measuring.suite import ceilings, plans_against
from gmlaas.auditing.policies import Policy, withholding
from gmlaas.auditing.report import AttackResult, AuditOptions, Control, Gap, PolicyResult

HALVINGS = 2  # of a budget that missed, since an attack plans anew for what its keys have


class Procedure:
    def __init__(self, measurer: Measurer, given: Policy, options: AuditOptions, goal: float) -> None:
        self.policies: dict[str, Policy] = {}
        self.warnings: list[str] = []
        self._measurer, self._given, self._options, self._goal = measurer, given, options, goal
        self._results: dict[str, PolicyResult] = {}

    def run(self) -> tuple[list[PolicyResult], Control]:
        self._measure([self._given, *candidates_of(self._given, self._measurer.victim.task, self._options)])
        if "budget" in self._options.candidates:
            leader = conclusions.recommend([*self._results.values()], self._options, self._goal)
            for name in dict.fromkeys([base_of(self._given, self._options).name, leader.name]):
                if name in self._results:
                    self._cap(name)
        given = self._results[self._given.name]
        found = run_control(self._measurer, self._given, given, self._options, self._goal)
        self._warn_of_narrower_copies(given)
        return [conclusions.doubting(result, found.failed) for result in self._results.values()], found

    def _measure(self, batch: list[Policy]) -> None:
        self.policies.update((policy.name, policy) for policy in batch)
        for result in self._measurer.measure(batch):
            given = self._results.get(self._given.name, result)
            objection = conclusions.objection_to(result, given, self._options)
            self._results[result.name] = result.model_copy(update={"objection": objection})
        majority = self._measurer.victim.majority_fidelity
        for name, result in self._results.items():
            policy = self.policies[name]
            narrower = self._withheld if policy is self._given else self._narrower_candidates(policy)
            self._results[name] = conclusions.borrowing(result, policy, narrower, self._options, majority)

    @cached_property
    def _withheld(self) -> dict[str, list[AttackResult]]:
        """What the given policy borrows. These always run, so that no candidate changes its verdict."""
        victim, trials = self._measurer.victim, {}
        for policy in withholding(self._given, victim.task):
            plans = plans_against(policy, victim, self._options)
            if policy.settings["node_ids"] != self._given.settings["node_ids"]:
                plans = [plan for plan in plans if plan.by_id]  # the others notice no difference
            trials[policy.name] = self._measurer.trials(policy, plans)
        return trials

    def _narrower_candidates(self, policy: Policy) -> dict[str, list[AttackResult]]:
        return {
            name: each.trials for name, each in self._results.items() if self.policies[name].narrows(policy)
        }

    def _warn_of_narrower_copies(self, given: PolicyResult) -> None:
        """An attack plans anew for a smaller budget, and may do better by luck."""
        for name in self._narrower_candidates(self._given):
            for knowledge, level in self._results[name].levels.items():
                if level.breaks(self._goal) and not given.levels[knowledge].breaks(self._goal):
                    self.warnings.append(
                        f"Under “{name}”, {level.attack} made a copy that the given policy would also allow."
                    )

    def _cap(self, name: str) -> None:
        arguments = self._results[name], self._options, self._goal
        aim, each = conclusions.aim_of(*arguments), conclusions.budget_for(*arguments)
        if not (aim and each):
            why = "No budget would be small enough." if aim else "No attack made a copy."
            self._measurer.gaps.append(Gap(what=f"A budget on top of “{name}”", why=why))
            return
        for budget in filter(None, (each >> halvings for halvings in range(HALVINGS + 1))):
            capped = self.policies[name].changed(f"budget {budget:,}", budget=budget)
            self._measure([capped])
            result = self._results.get(capped.name)
            if result is None or not result.levels[aim].breaks(self._goal):
                return
        self.warnings.append(f"“{capped.name}” missed its aim: the {aim} attacks still made a copy.")


def run_control(
    measurer: Measurer, given: Policy, result: PolicyResult, options: AuditOptions, goal: float
) -> Control:
    """Attack the model without defenses or budget, at each level that made no copy under the given policy.

    A copy under a candidate is no proof that the attacks work: false answers can steer one there by luck.
    """
    victim, bare = measurer.victim, given.bare()
    unproven = [name for name, level in result.levels.items() if not level.breaks(goal)]
    if not unproven:
        return Control()
    plans = plans_against(bare, victim, options)
    if "real data" not in unproven:
        plans = [plan for plan in plans if plan.knowledge in ("data-free", *unproven)]
    levels = conclusions.levels_of(measurer.trials(bare, plans), bare, options, victim.majority_fidelity)
    reached = {name: levels[name].fidelity or 0.0 for name in unproven}
    ceiling = None
    if reached.get("real data", goal) < goal:
        fits = measurer.trials(bare, list(ceilings()))
        ceiling = max([reached["real data"], *(fit.fidelity or 0.0 for fit in fits)])
    failed = dict(conclusions.control_failures(reached, ceiling, victim, options.budget, goal))
    return Control(undefended=reached, ceiling=ceiling, failed=failed)
