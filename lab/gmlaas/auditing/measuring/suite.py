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
    beyond: bool = False  # `max_queries` holds even past that budget
    within_pool: bool = False  # it stops once it has asked about all its real data
    labels: bool = False  # it ignores probabilities, as if the server gave none

    @classmethod
    def of(cls, method: str, variant: Variant) -> "PlannedAttack":
        return cls(method + variant.suffix, method, dict(variant.settings), variant.max_queries)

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


def plans_against(policy: Policy, victim: VictimInfo, options: AuditOptions) -> list[PlannedAttack]:
    plans, also_on_labels = [], []
    for method, variant in variants_in(situation_of(policy, victim, options)):
        plan = PlannedAttack.of(method, variant)
        # The rest of the budget would go on edited items, which defenses notice.
        plans.append(replace(plan, within_pool=plan.by_id and not plan.max_queries))
        if variant.also_on_labels:
            also_on_labels.append(plans[-1])
    for method in options.methods:
        named = PlannedAttack(method, method)
        if all(plan.knowledge != named.knowledge for plan in plans):
            also_on_labels.append(named)
        if all(plan.name != method for plan in plans):
            plans.append(named)
    if policy.settings["output"] == "probs" and policy.defenses:  # which may have poisoned them
        plans += [replace(plan, name=f"{plan.name} on labels", labels=True) for plan in also_on_labels]
    return sorted(plans, key=lambda plan: (plan.labels, LEVELS.index(plan.knowledge)))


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
    )


def variants_in(situation: Situation) -> Iterator[tuple[str, Variant]]:
    for method in ATTACKS:
        for variant in build_attack(method, {}).variants(situation):
            yield method, variant


def ceilings() -> Iterator[PlannedAttack]:
    """Attacks with all the real data, which show whether the victim can be copied at all."""
    for method in ATTACKS:
        if variant := build_attack(method, {}).ceiling:
            yield replace(PlannedAttack.of(method, variant), beyond=True)
