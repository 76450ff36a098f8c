"""Cross-validate the graph victims, and fill the tables of docs/results/attacks.md.

`python -m experiments.victims FOLDER` trains those that FOLDER lacks.
"""

import sys
from pathlib import Path

import gmlaas
from experiments.tables import RESULTS, fill_pages
from gmlaas_shared.models.folder import read_info
from gmlaas_shared.storage.folders import write_json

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


if __name__ == "__main__":
    cross_validate(Path(sys.argv[1]))
    fill_pages()
