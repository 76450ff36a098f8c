"""The order of an audit: the given policy and its candidates, then budgets, then the control."""

from gmlaas.auditing.conclusions import aim_of, budget_for, doubting, inheriting, objection_to, recommend
from gmlaas.auditing.control import control
from gmlaas.auditing.policies import Policy, base_of, candidates_of
from gmlaas.auditing.report import Control, Gap, Options, Outcome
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
        found = control(self._workshop, self._given, [*self._outcomes.values()], self._options, self._goal)
        return [doubting(outcome, found.failed) for outcome in self._outcomes.values()], found

    def _measure(self, batch: list[Policy]) -> None:
        self.policies.update((policy.name, policy) for policy in batch)
        for outcome in self._workshop.measure(batch):
            objection = objection_to(outcome, self._outcomes.get(self._given.name, outcome), self._options)
            self._outcomes[outcome.name] = outcome.model_copy(update={"objection": objection})
        majority = self._workshop.subject.majority_fidelity
        for outcome in inheriting([*self._outcomes.values()], self.policies, self._options, majority):
            self._outcomes[outcome.name] = outcome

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
