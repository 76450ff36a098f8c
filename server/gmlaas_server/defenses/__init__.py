"""Defenses by name. To add one, write its file and a line here."""

from collections.abc import Mapping
from typing import Any

from gmlaas_server.defenses.base import Context, Defense
from gmlaas_server.evidence import Evidence, Shelf, Watch
from gmlaas_shared.plugins import build

__all__ = ["DEFENSES", "Context", "Defense", "Evidence", "Shelf", "Watch", "build_defense"]

DEFENSES = {
    "flip": "gmlaas_server.defenses.flip:Flip",
    "guard": "gmlaas_server.defenses.guard:Guard",
    "tiebreak": "gmlaas_server.defenses.tiebreak:Tiebreak",
    "decoy": "gmlaas_server.defenses.decoy:Decoy",
    "prada": "gmlaas_server.defenses.prada:Prada",
    "adage": "gmlaas_server.defenses.adage:Adage",
    "validate": "gmlaas_server.defenses.validate:Validate",
    "round": "gmlaas_server.defenses.coarsening:Rounding",
    "top-k": "gmlaas_server.defenses.coarsening:TopK",
    "dawn": "gmlaas_server.defenses.dawn:Dawn",
    "reprogram": "gmlaas_server.defenses.reprogram:Reprogram",
    "reprogram-published": "gmlaas_server.defenses.reprogram:Published",
    "randp": "gmlaas_server.defenses.perturbation:RandP",
    "p-poison": "gmlaas_server.defenses.perturbation:PredictionPoisoning",
    "grad2": "gmlaas_server.defenses.perturbation:GradientRedirection",
    "misinformation": "gmlaas_server.defenses.misinformation:Misinformation",
    "meco": "gmlaas_server.defenses.meco:MeCo",
}


def build_defense(name: str, settings: Mapping[str, Any]) -> Defense:
    return build(Defense, DEFENSES, name, settings)
