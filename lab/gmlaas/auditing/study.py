"""The order of an audit: the given policy and its candidates, then budgets, then the control."""

from functools import cached_property

from gmlaas.auditing.conclusions import aim_of, borrowing, budget_for, doubting, objection_to, recommend
from gmlaas.auditing.control import control
from gmlaas.auditing.policies import Policy, base_of, candidates_of, withholding
from gmlaas.auditing.report import Control, Gap, Options, Outcome, Trial
from gmlaas.auditing.suite import plans_against
from gmlaas.auditing.workshop import Workshop

HALVINGS = 2  # of a budget that missed, since an attack plans anew for what its keys have


class Study:
    def __init__(self, workshop: Workshop, given: Policy, options: Options, goal: float) -> None:
        self.policies: dict[str, Policy] = {}
        self.warnings: list[str] = []
        self._workshop, self._given, self._options, self._goal = workshop, given, options, goal
        self._outcomes: dict[str, Outcome] = {}

    def run(self) -> tuple[list[Outcome], Control]:
        self._measure([self._given, *candidates_of(self._given, self._workshop.subject.task, self._options)])
        if "budget" in self._options.candidates:
            leader = recommend([*self._outcomes.values()], self._options, self._goal)
            for name in dict.fromkeys([base_of(self._given, self._options).name, leader.name]):
                if name in self._outcomes:
                    self._cap(name)
        given = self._outcomes[self._given.name]
        found = control(self._workshop, self._given, given, self._options, self._goal)
        self._warn_of_narrower_copies(given)
        return [doubting(outcome, found.failed) for outcome in self._outcomes.values()], found

    def _measure(self, batch: list[Policy]) -> None:
        self.policies.update((policy.name, policy) for policy in batch)
        for outcome in self._workshop.measure(batch):
            objection = objection_to(outcome, self._outcomes.get(self._given.name, outcome), self._options)
            self._outcomes[outcome.name] = outcome.model_copy(update={"objection": objection})
        majority = self._workshop.subject.majority_fidelity
        for name, outcome in self._outcomes.items():
            policy = self.policies[name]
            narrower = self._withheld if policy is self._given else self._narrower_candidates(policy)
            self._outcomes[name] = borrowing(outcome, policy, narrower, self._options, majority)

    @cached_property
    def _withheld(self) -> dict[str, list[Trial]]:
        """What the given policy borrows. These always run, so that no candidate changes its verdict."""
        subject, trials = self._workshop.subject, {}
        for policy in withholding(self._given, subject.task):
            plans = plans_against(policy, subject, self._options)
            if policy.settings["node_ids"] != self._given.settings["node_ids"]:
                plans = [plan for plan in plans if plan.by_id]  # the others notice no difference
            trials[policy.name] = self._workshop.trials(policy, plans)
        return trials

    def _narrower_candidates(self, policy: Policy) -> dict[str, list[Trial]]:
        return {
            name: each.trials for name, each in self._outcomes.items() if self.policies[name].narrows(policy)
        }

    def _warn_of_narrower_copies(self, given: Outcome) -> None:
        """An attack plans anew for a smaller budget, and may do better by luck."""
        for name in self._narrower_candidates(self._given):
            for knowledge, level in self._outcomes[name].levels.items():
                if level.breaks(self._goal) and not given.levels[knowledge].breaks(self._goal):
                    self.warnings.append(
                        f"Under “{name}”, {level.attack} made a copy that the given policy would also allow."
                    )

    def _cap(self, name: str) -> None:
        arguments = self._outcomes[name], self._options, self._goal
        aim, each = aim_of(*arguments), budget_for(*arguments)
        if not (aim and each):
            why = "No budget would be small enough." if aim else "No attack made a copy."
            self._workshop.gaps.append(Gap(what=f"A budget on top of “{name}”", why=why))
            return
        for budget in filter(None, (each >> halvings for halvings in range(HALVINGS + 1))):
            self._measure([capped := self.policies[name].changed(f"budget {budget:,}", budget=budget)])
            if capped.name not in self._outcomes or not self._outcomes[capped.name].levels[aim].breaks(
                self._goal
            ):
                return
        self.warnings.append(f"“{capped.name}” missed its aim: the {aim} attacks still made a copy.")
