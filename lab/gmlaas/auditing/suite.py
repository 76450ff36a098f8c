"""Which attacks a policy faces: the strongest at each level of knowledge, and those made for its defenses."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from gmlaas.auditing.policies import Policy
from gmlaas.auditing.report import Options, Subject
from gmlaas_attacker.attacks import build_attack
from gmlaas_shared.card import Knowledge, Task

# A defense in neither set, such as the owner's own, faces every tactic.
JUDGE_NO_KEY = {"flip", "dawn", "validate", "round", "top-k", "randp", "p-poison", "grad2", "meco"}
JUDGE_NO_KEY |= {"misinformation", "reprogram", "reprogram-published"}
NOT_RANDOM = {"guard", "decoy", "validate", "round", "top-k", "p-poison", "grad2"}
NOT_RANDOM |= {"misinformation", "reprogram", "reprogram-published"}
FEW = 500  # queries, where real data is chosen with care. Past that, asking about all of it does as well.
SEARCHABLE = 50  # features, as many as a round of the search for their scales has rows
FORMS = 3000  # queries, for copies that are simple enough to need no more


@dataclass(frozen=True)
class Plan:
    name: str
    method: str
    settings: dict[str, Any] = field(default_factory=dict)
    most: int | None = None  # queries, if fewer than the horizon's
    by_id: bool = False  # whether it asks by id where it may
    labels: bool = False  # it ignores probabilities, as if the server gave none
    beyond: bool = False  # `most` holds even past the horizon

    @property
    def knowledge(self) -> Knowledge:
        return build_attack(self.method, self.settings).knowledge


CEILING = Plan("forms-real on all the data", "forms-real", most=20_000, by_id=True, beyond=True)


def searchable(subject: Subject) -> bool:
    return subject.task == "node" and subject.features <= SEARCHABLE


def plans_against(policy: Policy, subject: Subject, options: Options) -> list[Plan]:
    plans = [*_without_real_data(policy, subject, options), *_with_real_data(subject.task, options)]
    if options.pool:
        plans.append(Plan("knockoff", "knockoff"))
    for method in dict.fromkeys(options.methods):
        if all(plan.name != method for plan in plans):
            plans.append(Plan(method, method, by_id=build_attack(method, {}).knowledge == "real data"))
    if policy.settings["output"] == "probs" and policy.defenses:  # which may have poisoned them
        first: dict[Knowledge, Plan] = {}
        for plan in plans:
            first.setdefault(plan.knowledge, plan)
        again = [plan for plan in plans if plan in first.values() or plan.method.startswith("forms-")]
        plans += [replace(plan, name=f"{plan.name} on labels", labels=True) for plan in again]
    return plans


def _without_real_data(policy: Policy, subject: Subject, options: Options) -> Iterator[Plan]:
    task, on, in_range = subject.task, set(policy.defenses), {"in_range": True}
    forges, keys = task != "link", options.keys
    if "validate" not in on:
        yield Plan("boundary", "boundary")
    if "validate" in on or task != "graph":  # on graphs the setting changes nothing
        yield Plan("boundary in range", "boundary", in_range)
    if on - NOT_RANDOM:
        yield Plan("vote", "vote", {"settings": in_range if "validate" in on else {}})
    if searchable(subject):
        yield Plan("forms-free", "forms-free", in_range if "validate" in on else {}, most=FORMS)
    if forges:
        yield Plan("mimic", "mimic")
        yield Plan("forms-statistics", "forms-statistics", most=FORMS if task == "node" else FEW)
    if on - JUDGE_NO_KEY:
        inner: dict[str, Any] = {"method": "boundary", "settings": in_range}
        yield Plan("early boundary", "early", {**inner, "patience": keys})
        if forges:
            yield Plan("early mimic", "early", {"patience": keys})
        if task == "node":
            inner = {"method": "forms-statistics"}
            yield Plan("early forms-statistics", "early", {**inner, "patience": keys}, most=FORMS)
        if task == "node" and min(options.budget // keys, policy.budget or options.budget) >= 4:
            yield Plan("near-copies", "near-copies", {"keys": keys, "rows": 32, "edits": 3})


def _with_real_data(task: Task, options: Options) -> Iterator[Plan]:
    """Where no ids are answered, each of these sends the graph that it holds."""
    if task != "link":
        yield Plan("active", "active", most=FEW, by_id=True)
    elif options.budget > FEW:  # it saves one copy, at its end
        yield Plan("real-data, few", "real-data", most=FEW, by_id=True)
    yield Plan("real-data", "real-data", by_id=True)
    yield Plan("forms-real", "forms-real", most=FORMS, by_id=True)
