"""Fill docs/timings.md from what `benchmarks.features` and `benchmarks.attacks` stored."""

import sys
from functools import partial

from pages import DOCS, HERE, NOT_RUN, Tables, fill

from gmlaas.experiments.tables import Row

sys.path.append(str(HERE.parent))
from benchmarks import attacks, features
from benchmarks.workshop import EPOCHS

PAGE = DOCS / "timings.md"
VARIANTS = {"start": "call", "load": "format", "defend": "defense", "audit": "options"}


def rows(feature: str) -> list[Row]:
    found = [_row(measure) for measure in features.stored().measures if measure.feature == feature]
    return found or [{feature: NOT_RUN}]


def _row(measure: features.Measure) -> Row:
    ours, floor = measure.ours, measure.floor
    row = {"input": measure.input} if measure.input else {}
    if measure.feature in VARIANTS:
        row[VARIANTS[measure.feature]] = measure.variant
    if measure.feature == "train":
        row["epochs"] = str(EPOCHS[measure.input])
    row |= {
        "seconds": _seconds(ours.seconds),
        "CPU seconds": _seconds(ours.cpu_seconds),
        "peak MB": f"{ours.peak_megabytes:,}",
    }
    if floor:
        row |= {
            "floor, CPU seconds": _seconds(floor.cpu_seconds),
            "floor, peak MB": f"{floor.peak_megabytes:,}",
            "CPU over floor": f"{ours.cpu_seconds / floor.cpu_seconds:.1f}x",
        }
    return row


def _seconds(seconds: float) -> str:
    return f"{seconds:.2f}" if seconds < 1 else f"{seconds:.1f}"


def machine() -> list[Row]:
    results = features.stored()
    return [{"machine": results.machine} | results.versions]


TABLES: Tables = {
    "machine": machine,
    **{name: partial(rows, name) for name in features.FEATURES},
    "attack machine": lambda: attacks.machine_rows(attacks.stored()),
    "loopback": lambda: attacks.loopback_rows(attacks.stored()),
    "attacks": lambda: attacks.attack_rows(attacks.stored()),
}

if __name__ == "__main__":
    fill(PAGE, TABLES)
