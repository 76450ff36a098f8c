"""Cross-validate the graph victims, and fill the tables of docs/models.md.

`python experiments/victims.py FOLDER` trains those that FOLDER lacks.
"""

import sys
from pathlib import Path
from statistics import mean

import orjson
from pages import DOCS, RESULTS, Tables, fill

import gmlaas
from gmlaas.experiments.tables import Row
from gmlaas_shared.models.folder import read_info
from gmlaas_shared.storage.folders import write_json

PAGE = DOCS / "models.md"
STORED = RESULTS / "graph-victims.json"

# The reprogramming paper's pairs, with gin where it names none, and the number of folds to run.
VICTIMS = [
    ("MUTAG", "inception", 10),
    ("ENZYMES", "inception", 3),
    ("PROTEINS", "dugnn", 3),
    ("NCI1", "dugnn", 3),
    ("COLLAB_1000", "gin", 1),
]


def cross_validate(folder: Path) -> None:
    results: dict[str, list[object]] = {}
    for dataset, arch, folds in VICTIMS:
        for fold in range(folds):
            if not (out := folder / f"{dataset}-{arch}-{fold}").exists():
                gmlaas.train(dataset, out=out, arch=arch, fold=fold)
            results.setdefault(dataset, []).append(read_info(out).notes)
    write_json(STORED, results)


def accuracy() -> list[Row]:
    results = orjson.loads(STORED.read_bytes())

    def percent(dataset: str, name: str) -> str:
        return f"{100 * mean(notes[name] for notes in results[dataset]):.1f}"

    return [
        {
            "dataset": dataset,
            "victim": arch,
            "test accuracy": percent(dataset, "accuracy"),
            "majority class": percent(dataset, "majority_rate"),
            "by fold, from 0": " ".join(f"{100 * notes['accuracy']:.0f}" for notes in results[dataset]),
        }
        for dataset, arch, _ in VICTIMS
    ]


TABLES: Tables = {"accuracy": accuracy}

if __name__ == "__main__":
    cross_validate(Path(sys.argv[1]))
    fill(PAGE, TABLES)
