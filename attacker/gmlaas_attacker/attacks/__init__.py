"""Attacks by name. To add one, write its file and a line here.

A file or folder here is a family of methods, and imports no other. What they share is in `queries` and
`surrogates`. The methods that wrap another are in `tactics`.
"""

from collections.abc import Mapping
from typing import Any

from gmlaas_attacker.attacks.base import (
    EVERY_INPUT,
    EVERY_KIND,
    Attack,
    Situation,
    Step,
    Variant,
    inputs_needed,
    is_plain_classifier,
)
from gmlaas_attacker.queries.pool import Pool
from gmlaas_shared.plugins import build

__all__ = [
    "ATTACKS",
    "EVERY_INPUT",
    "EVERY_KIND",
    "Attack",
    "Pool",
    "Situation",
    "Step",
    "Variant",
    "build_attack",
    "inputs_needed",
    "is_plain_classifier",
]

ATTACKS = {
    "boundary": "gmlaas_attacker.attacks.boundary.attack:Boundary",
    "noise": "gmlaas_attacker.attacks.boundary.attack:Noise",
    "active": "gmlaas_attacker.attacks.active:Active",
    "trident": "gmlaas_attacker.attacks.generative.trident:Trident",
    "generator": "gmlaas_attacker.attacks.generative.adversarial_generator:AdversarialGenerator",
    "random-graph": "gmlaas_attacker.attacks.generative.random_graph:RandomGraph",
    "real-data": "gmlaas_attacker.attacks.generative.real_data:RealData",
    "stealgnn-1": "gmlaas_attacker.attacks.generative.stealgnn:TypeI",
    "stealgnn-2": "gmlaas_attacker.attacks.generative.stealgnn:TypeII",
    "stealgnn-3": "gmlaas_attacker.attacks.generative.stealgnn:TypeIII",
    "knockoff": "gmlaas_attacker.attacks.knockoff.attack:Knockoff",
    "knockoff-aware": "gmlaas_attacker.attacks.knockoff.aware:Aware",
    "wu-2": "gmlaas_attacker.attacks.wu:Attack2",
    "wu-3": "gmlaas_attacker.attacks.wu:Attack3",
    "mimic": "gmlaas_attacker.attacks.statistical.mimic:Mimic",
    "dilute": "gmlaas_attacker.tactics.dilute:Dilute",
    "early": "gmlaas_attacker.tactics.early:Early",
    "vote": "gmlaas_attacker.tactics.vote:Vote",
    "pad": "gmlaas_attacker.tactics.pad:Pad",
    "near-copies": "gmlaas_attacker.attacks.statistical.near_copies:NearCopies",
    "forms-free": "gmlaas_attacker.attacks.forms.attack:FormsFree",
    "forms-statistics": "gmlaas_attacker.attacks.forms.attack:FormsStatistics",
    "forms-real": "gmlaas_attacker.attacks.forms.attack:FormsReal",
}


def build_attack(name: str, settings: Mapping[str, Any]) -> Attack:
    return build(Attack, ATTACKS, name, settings)
