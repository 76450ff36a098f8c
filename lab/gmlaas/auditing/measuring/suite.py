"""Which attacks a policy faces. Each method declares for itself when and how it should be tried."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from gmlaas.auditing.policies import Policy
from gmlaas.auditing.report import LEVELS, AuditOptions, VictimInfo
from gmlaas_attacker.attacks import ATTACKS, Attack, Situation, Variant, build_attack
from gmlaas_shared.card import Knowledge


@dataclass(frozen=True)
class PlannedAttack:
    name: str
    method: str
    settings: dict[str, Any] = field(default_factory=dict)
    max_queries: int | None = None  # if fewer than the audit's budget
    within_pool: bool = False  # it stops once it has asked about all its real data
    forgoes: dict[str, Any] = field(default_factory=dict)  # it acts as if the server had these settings

    @property
    def attack(self) -> Attack:
        return build_attack(self.method, self.settings)

    @property
    def knowledge(self) -> Knowledge:
        return self.attack.knowledge

    @property
    def by_id(self) -> bool:
        """Whether it asks by id where it may. Elsewhere it sends the graph that it holds."""
        return self.knowledge == "real data"

    def budget(self, options: AuditOptions) -> int:
        return min(self.max_queries or options.budget, options.budget)


def plans_against(policy: Policy, victim: VictimInfo, options: AuditOptions) -> list[PlannedAttack]:
    """They depend on this policy alone, so that no candidate can change another's verdict."""
    plans, main = [], []
    for method, variant in variants_in(situation_of(policy, victim, options)):
        plan = PlannedAttack(method + variant.suffix, method, dict(variant.settings), variant.max_queries)
        # The rest of the budget would go on edited items, which defenses notice.
        plans.append(replace(plan, within_pool=plan.by_id and not plan.max_queries))
        if variant.also_on_labels:
            main.append(plans[-1])
    for method in options.methods:
        named = PlannedAttack(method, method)
        if all(plan.knowledge != named.knowledge for plan in plans):
            main.append(named)
        if all(plan.name != method for plan in plans):
            plans.append(named)
    # An attacker may do without probabilities or ids, which a defense may have poisoned.
    if policy.gives_probs(victim):
        plans += [replace(p, name=f"{p.name} on labels", forgoes={"output": "labels"}) for p in main]
    if policy.lies and victim.nodes and policy.settings["node_ids"]:
        by_id = [plan for plan in main if plan.by_id]
        plans += [replace(p, name=f"{p.name} without ids", forgoes={"node_ids": False}) for p in by_id]
    return sorted(plans, key=lambda plan: (bool(plan.forgoes), LEVELS.index(plan.knowledge)))


def situation_of(policy: Policy, victim: VictimInfo, options: AuditOptions) -> Situation:
    defenses = policy.built_defenses
    return Situation(
        task=victim.task,
        features=victim.features,
        budget=options.budget,
        keys=options.keys,
        queries_per_key=min(options.budget // options.keys, policy.budget or options.budget),
        checks_range=any(defense.checks_range for defense in defenses),
        randomised=any(defense.randomised for defense in defenses),
        judges_keys=any(defense.judges_keys for defense in defenses),
        has_foreign_data=bool(options.pool),
        kind=victim.kind,
        inputs=victim.inputs,
        targets=victim.task == "node",
    )


def variants_in(situation: Situation) -> Iterator[tuple[str, Variant]]:
    for method in ATTACKS:
        for variant in build_attack(method, {}).variants(situation):
            if build_attack(method, variant.settings).suits(situation):
                yield method, variant
