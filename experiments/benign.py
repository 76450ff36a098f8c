"""Measure how often `guard` flags honest keys, and fill the tables of docs/guard.md.

python experiments/benign.py [--draws N] [--keys N] [MODEL_DIR]...
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

from pages import DOCS, RESULTS, Tables, fill

import gmlaas
from gmlaas.benign import Outcome, measure_benign
from gmlaas.experiments.tables import Row
from gmlaas_shared.storage.folders import write_json

PAGE = DOCS / "guard.md"
STORED = RESULTS / "benign" / "outcomes.json"
# Kinds of customer with no counterpart among the drifts and segments that the detector is calibrated on.
UNCALIBRATED = {
    "ten items",
    "one community",
    "float16",
    "a column in other units",
    "shrunk to the mean",
    "scaled, noisy and dropped",
    "each row rescaled by 0.5 to 2",
    "two columns swapped",
    "values to the power 0.8",
    "heavy-tailed noise",
    "10% of nodes blank",
}


def measure(victim: Path, draws: int, keys: int) -> list[Outcome]:
    """With the defense fitted to a copy."""
    with tempfile.TemporaryDirectory() as folder:
        gmlaas.defend(copy := shutil.copytree(victim, Path(folder, victim.name)), "guard", replace=True)
        return measure_benign(copy, draws=draws, keys=keys)


def store(name: str, outcomes: list[Outcome]) -> None:
    STORED.parent.mkdir(exist_ok=True)
    before = json.loads(STORED.read_text()) if STORED.exists() else {}
    write_json(STORED, before | {name: [outcome.model_dump() for outcome in outcomes]})


def flagged() -> list[Row]:
    """The percentage of keys flagged while others attack, for the worse way to send the items."""
    victims = json.loads(STORED.read_text())
    shares: dict[str, dict[str, float]] = {}
    for victim, outcomes in victims.items():
        for each in map(Outcome.model_validate, outcomes):
            row = shares.setdefault(each.customer, {})
            row[victim] = max(row.get(victim, 0), each.flagged / each.keys)
    return [
        {"customer": customer + " †" * (customer in UNCALIBRATED)}
        | {victim: percent(row[victim]) if victim in row else "" for victim in victims}
        for customer, row in shares.items()
    ]


def percent(share: float) -> str:
    return f"{100 * share:.1f}" if share else "0"


TABLES: Tables = {"flagged": flagged}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("victims", nargs="*", type=Path, metavar="MODEL_DIR")
    parser.add_argument("--draws", type=int, default=10, help="customers of each kind")
    parser.add_argument("--keys", type=int, default=50, help="keys of each customer")
    arguments = parser.parse_args()
    for victim in arguments.victims:
        store(victim.name, measure(victim, arguments.draws, arguments.keys))
    fill(PAGE, TABLES)
