"""The order of an audit: the given policy and its control, the candidates, then traces and budgets."""

from collections.abc import Sequence

from gmlaas.auditing.candidates import base_of, candidates_of, traced
from gmlaas.auditing.judging import conclusions
from gmlaas.auditing.judging.figures import goal_of, levels_of
from gmlaas.auditing.measuring.measurer import Measurer
from gmlaas.auditing.measuring.suite import plans_against
from gmlaas.auditing.policies import Policy
from gmlaas.auditing.report import AuditOptions, Control, Gap, PolicyResult
from gmlaas_shared.query import Query

HALVINGS = 2  # of a budget that missed, since an attack plans anew for what its keys have


class Procedure:
    def __init__(self, measurer: Measurer, given: Policy, options: AuditOptions) -> None:
        self.policies = {given.name: given}
        self.results: dict[str, PolicyResult] = {}
        self.control = Control()
        self._measurer, self._given, self._options = measurer, given, options
        self._goal = goal_of(options, measurer.victim)

    def measure_given(self, traffic: list[Query]) -> PolicyResult:
        """Its verdict is final before any candidate runs."""
        result = self._measurer.given(self._given, traffic)
        self.control = self._control(result)
        self._keep([self._given], [result])
        return self.results[result.name]

    def measure_candidates(self) -> Policy:
        """Returns the policy to ship."""
        victim, options = self._measurer.victim, self._options
        self._measure(candidates_of(self._given, victim, options))
        if any(level.breaks(self._goal) for level in self.results[self._leader().name].levels.values()):
            self._measure(traced(self._leader(), options))
        if "budget" in options.candidates:
            for name in dict.fromkeys([base_of(self._given, victim, options).name, self._leader().name]):
                if name in self.results and self.results[name].trials:
                    self._cap(name)
        return self._leader()

    def _leader(self) -> Policy:
        return self.policies[conclusions.recommend([*self.results.values()], self._options, self._goal).name]

    def _measure(self, candidates: Sequence[Policy]) -> None:
        batch: list[Policy] = []
        for policy in self._measurer.tuned(candidates):
            if all(policy.settings != other.settings for other in [*self.policies.values(), *batch]):
                batch.append(policy)
        self._keep(batch, self._measurer.measure(batch))

    def _keep(self, policies: Sequence[Policy], results: Sequence[PolicyResult]) -> None:
        self.policies |= {policy.name: policy for policy in policies}
        self.results |= {each.name: conclusions.doubting(each, self.control.failed) for each in results}

    def _cap(self, name: str) -> None:
        result = self.results[name]
        aim = conclusions.aim_of(result, self._options, self._goal)
        each = conclusions.budget_for(result.levels[aim], self._options.keys, self._goal) if aim else 0
        if not (aim and each):
            why = "No budget would be small enough." if aim else "No attack made a copy."
            self._measurer.gaps.append(Gap(what=f"A budget on top of “{name}”", why=why))
            return
        for budget in filter(None, (each >> halvings for halvings in range(HALVINGS + 1))):
            capped = self.policies[name].changed(f"budget {budget:,}", budget=budget)
            self._keep([capped], self._measurer.measure([capped]))
            if capped.name not in self.results or not self.results[capped.name].levels[aim].breaks(
                self._goal
            ):
                return

    def _control(self, given: PolicyResult) -> Control:
        """Attack without defenses or budget, at each level that made no copy under the given policy.

        A copy under a candidate is no proof that the attacks work: false answers can steer one there by luck.
        """
        victim, options, bare = self._measurer.victim, self._options, self._given.bare()
        unproven = [name for name, level in given.levels.items() if not level.breaks(self._goal)]
        if not unproven:
            return Control()
        plans = plans_against(bare, victim, options)
        if "real data" not in unproven:
            plans = [plan for plan in plans if plan.knowledge in ("data-free", *unproven)]
        (trials,) = self._measurer.attacker.trials([(bare, plans)])
        levels = {n: level for n, level in levels_of(trials, bare, options, victim).items() if n in unproven}
        reasons = {
            name: conclusions.why_attacks_fail(level, victim, options.budget, self._goal)
            for name, level in levels.items()
        }
        return Control(
            undefended={name: level.score or 0.0 for name, level in levels.items()},
            failed={name: why for name, why in reasons.items() if why},
        )
