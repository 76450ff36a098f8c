"""Which attacks a policy faces: the strongest at each level of knowledge, and those made for its defenses."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from gmlaas.auditing.policies import Policy
from gmlaas.auditing.report import Knowledge, Options
from gmlaas_attacker.attacks import build_attack
from gmlaas_shared.card import Task

# A defense in neither set, such as the owner's own, faces every tactic.
JUDGE_NO_KEY = {"flip", "dawn", "validate", "round", "top-k", "randp", "p-poison", "grad2", "meco"}
JUDGE_NO_KEY |= {"misinformation", "reprogram", "reprogram-published"}
NOT_RANDOM = {"decoy", "validate", "round", "top-k", "p-poison", "grad2"}
NOT_RANDOM |= {"misinformation", "reprogram", "reprogram-published"}
FEW = 500  # queries, where real data is chosen with care. Past that, asking about all of it does as well.


@dataclass(frozen=True)
class Plan:
    name: str
    method: str
    settings: dict[str, Any] = field(default_factory=dict)
    most: int | None = None  # queries, if fewer than the horizon's
    by_id: bool = False  # whether it may ask by id
    labels: bool = False  # it ignores probabilities, as if the server gave none
    pieces: bool = False  # its pool is the hosted graph, to be sent in pieces

    @property
    def knowledge(self) -> Knowledge:
        return "real data" if self.pieces else build_attack(self.method, self.settings).knowledge


def plans_against(policy: Policy, task: Task, options: Options) -> list[Plan]:
    plans = [*_without_real_data(policy, task, options), *_with_real_data(policy, task, options)]
    if options.pool:
        plans.append(Plan("knockoff", "knockoff"))
    for method in dict.fromkeys(options.methods):
        if all(plan.name != method for plan in plans):
            plans.append(Plan(method, method, by_id=build_attack(method, {}).knowledge == "real data"))
    if policy.settings["output"] == "probs" and policy.defenses:  # which may have poisoned them
        first: dict[Knowledge, Plan] = {}
        for plan in plans:
            first.setdefault(plan.knowledge, plan)
        plans += [replace(p, name=f"{p.name} on labels", labels=True) for p in first.values()]
    return plans


def _without_real_data(policy: Policy, task: Task, options: Options) -> Iterator[Plan]:
    on, in_range = set(policy.defenses), {"in_range": True}
    forges, keys = task != "link", options.keys
    if "validate" not in on:
        yield Plan("boundary", "boundary")
    if "validate" in on or task != "graph":  # on graphs the setting changes nothing
        yield Plan("boundary in range", "boundary", in_range)
    if on - NOT_RANDOM:
        yield Plan("vote", "vote", {"settings": in_range if "validate" in on else {}})
    if forges:
        yield Plan("mimic", "mimic")
    if on - JUDGE_NO_KEY:
        inner = {"method": "boundary", "settings": in_range}
        yield Plan("early boundary", "early", {**inner, "patience": keys})
        if forges:
            yield Plan("early mimic", "early", {"patience": keys})
        if task == "node" and min(options.budget // keys, policy.budget or options.budget) >= 4:
            yield Plan("near-copies", "near-copies", {"keys": keys, "rows": 32, "edits": 3})


def _with_real_data(policy: Policy, task: Task, options: Options) -> Iterator[Plan]:
    if task == "graph":
        yield Plan("active", "active", most=FEW)
        yield Plan("real-data", "real-data")
    elif not policy.settings["node_ids"]:
        yield Plan("real pieces", "knockoff", pieces=True)
    else:
        if task == "node":
            yield Plan("active", "active", most=FEW, by_id=True)
        elif options.budget > FEW:  # it saves one copy, at its end
            yield Plan("real-data, few", "real-data", most=FEW, by_id=True)
        yield Plan("real-data", "real-data", by_id=True)
