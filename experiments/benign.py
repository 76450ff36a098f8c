"""Measure what `decoy` costs benign clients, and fill the tables of docs/decoy.md.

python experiments/benign.py [MODEL_DIR]...
"""

import json
import shutil
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from pages import DOCS, RESULTS, Tables, fill, study

import gmlaas
from gmlaas.benign import Outcome, measure_benign
from gmlaas.experiments.tables import Row
from gmlaas_shared.storage.folders import write_json

PAGE = DOCS / "decoy.md"
STORED = RESULTS / "benign" / "outcomes.json"


def measure(victim: Path) -> None:
    """Fit the defense to a copy, and store the outcomes under the folder's name."""
    with tempfile.TemporaryDirectory() as folder:
        gmlaas.defend(copy := shutil.copytree(victim, Path(folder, victim.name)), "decoy", replace=True)
        outcomes = [outcome.model_dump() for outcome in measure_benign(copy)]
    STORED.parent.mkdir(exist_ok=True)
    before = json.loads(STORED.read_text()) if STORED.exists() else {}
    write_json(STORED, before | {victim.name: outcomes})


def table(shown: Callable[[Outcome], str]) -> list[Row]:
    victims = {
        victim: {each["client"]: shown(Outcome(**each)) for each in outcomes}
        for victim, outcomes in json.loads(STORED.read_text()).items()
    }
    clients = max(victims.values(), key=len)
    return [{"victim": victim} | dict.fromkeys(clients, "") | cells for victim, cells in victims.items()]


def near_copies() -> list[Row]:
    rows: dict[str, dict[str, str]] = {}
    attacks = dict.fromkeys((group.cell.names.attack for group in study("near-copies")), "")
    for group in study("near-copies"):
        names = group.cell.names
        row = rows.setdefault(names.policy, {"server": names.policy} | attacks)
        row[names.attack] = group.percent(lambda result: result.best_fidelity)
    return list(rows.values())


TABLES: Tables = {
    "near-copies": near_copies,
    "flagged": partial(table, lambda each: f"{100 * each.flagged / each.keys:.1f}"),
    "accuracy": partial(table, lambda each: f"{100 * (each.undefended_accuracy - each.accuracy):.2f}"),
}


if __name__ == "__main__":
    for name in sys.argv[1:]:
        measure(Path(name))
    fill(PAGE, TABLES)
