"""Measure how often `guard` flags honest keys of these victims, and store that under their names."""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

import gmlaas
from experiments.honest.simulation import FlagCount, count_flags
from experiments.tables import RESULTS, fill_pages
from gmlaas_shared.storage.folders import write_json

STORED = RESULTS / "benign/outcomes.json"


def measure(victim: Path, draws: int, keys: int) -> list[FlagCount]:
    """With the defense fitted to a copy."""
    with tempfile.TemporaryDirectory() as folder:
        gmlaas.defend(copy := shutil.copytree(victim, Path(folder, victim.name)), "guard", replace=True)
        return count_flags(copy, draws=draws, keys=keys)


def store(name: str, counts: list[FlagCount]) -> None:
    STORED.parent.mkdir(exist_ok=True)
    before = json.loads(STORED.read_text()) if STORED.exists() else {}
    write_json(STORED, before | {name: [count.model_dump() for count in counts]})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("victims", nargs="+", type=Path, metavar="MODEL_DIR")
    parser.add_argument("--draws", type=int, default=10, help="customers of each kind")
    parser.add_argument("--keys", type=int, default=50, help="keys of each customer")
    arguments = parser.parse_args()
    for victim in arguments.victims:
        store(victim.name, measure(victim, arguments.draws, arguments.keys))
    fill_pages()
