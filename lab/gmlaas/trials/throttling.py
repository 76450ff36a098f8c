"""Lifting the waits that a defense puts on flagged keys. They change no answer, only the time taken."""

from collections.abc import Mapping
from typing import Any

from gmlaas_server.defenses import build_defense

LIFTED = 10**11  # queries per second


def unthrottled(defenses: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
    """The defenses' settings, with every `throttle_rate` that a server may change lifted."""
    lifted = {name: dict(settings) for name, settings in defenses.items()}
    for name, settings in lifted.items():
        defense = build_defense(name, settings)
        if "throttle_rate" in (defense.adjustable if defense.needs_fit else type(defense).model_fields):
            settings["throttle_rate"] = LIFTED
    return lifted
