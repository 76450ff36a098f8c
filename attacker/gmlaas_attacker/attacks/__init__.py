"""Attacks by name. To add one, write its file and a line here."""

from collections.abc import Mapping
from typing import Any

from gmlaas_attacker.attacks.base import Attack, Pool, Situation, Step, Variant
from gmlaas_shared.plugins import build

__all__ = ["ATTACKS", "Attack", "Pool", "Situation", "Step", "Variant", "build_attack"]

ATTACKS = {
    "boundary": "gmlaas_attacker.attacks.boundary:Boundary",
    "noise": "gmlaas_attacker.attacks.boundary:Noise",
    "active": "gmlaas_attacker.attacks.active:Active",
    "trident": "gmlaas_attacker.attacks.trident:Trident",
    "generator": "gmlaas_attacker.attacks.adversarial:Adversarial",
    "random-graph": "gmlaas_attacker.attacks.random_graph:RandomGraph",
    "real-data": "gmlaas_attacker.attacks.real_data:RealData",
    "stealgnn-1": "gmlaas_attacker.attacks.stealgnn:TypeI",
    "stealgnn-2": "gmlaas_attacker.attacks.stealgnn:TypeII",
    "stealgnn-3": "gmlaas_attacker.attacks.stealgnn:TypeIII",
    "knockoff": "gmlaas_attacker.attacks.cloning.knockoff:Knockoff",
    "knockoff-aware": "gmlaas_attacker.attacks.cloning.aware:Aware",
    "wu-2": "gmlaas_attacker.attacks.cloning.wu:Attack2",
    "wu-3": "gmlaas_attacker.attacks.cloning.wu:Attack3",
    "mimic": "gmlaas_attacker.attacks.informed.mimic:Mimic",
    "dilute": "gmlaas_attacker.attacks.informed.dilute:Dilute",
    "early": "gmlaas_attacker.attacks.informed.early:Early",
    "vote": "gmlaas_attacker.attacks.informed.vote:Vote",
    "near-copies": "gmlaas_attacker.attacks.informed.copies:NearCopies",
    "forms-free": "gmlaas_attacker.attacks.forms.attacks:FormsFree",
    "forms-statistics": "gmlaas_attacker.attacks.forms.attacks:FormsStatistics",
    "forms-real": "gmlaas_attacker.attacks.forms.attacks:FormsReal",
}


def build_attack(name: str, settings: Mapping[str, Any]) -> Attack:
    return build(Attack, ATTACKS, name, settings)
