"""Our figures beside those of the reprogramming paper."""

from statistics import mean
from typing import Any

from experiments.tables.records import get, mean_score, published, score, study
from gmlaas.experiments.tables import Row

PAPER = published("reprogramming")
DATASETS = ["MUTAG", "ENZYMES", "NCI1", "PROTEINS"]  # these two are in the order of the paper's columns
SURROGATES = ["GraphSAGE", "GIUNet", "GIC"]
DEFENSES = ["none", "RandP", "P-poison", "GRAD²", "AM", "MeCo", "published", "reprogram"]


def _paper(*path: str | int) -> str:
    """The paper's figure in parentheses, where it has one."""
    found: Any = PAPER
    for step in path:
        if isinstance(found, dict) and step not in found:
            return ""
        found = found[step]
    return f" ({found:.1f})"


def trident() -> list[Row]:
    return [
        {
            "policy": group.cell.names.policy,
            "best fidelity": score(group, "best_fidelity"),
            "honest accuracy": group.honest("accuracy"),
        }
        for group in study("trident-defended")
        if group.cell.names.policy in ("none", "published", "reprogram", "flip", "reprogram + flip")
    ]


def pools() -> list[Row]:
    """The surrogate's accuracy at its last checkpoint and at its best."""
    rows: dict[tuple[str, str], dict[str, str]] = {}
    for group in study("reprogram-targets") + study("other-pools"):
        names = group.cell.names
        asks = group.cell.pool or "generator"
        empty = dict.fromkeys(["none", "published", "reprogram", "random answers"], "")
        first = {"victim": names.dataset, "pool": asks, "majority": mean_score(group, "majority_rate")}
        row = rows.setdefault((names.dataset, asks), first | empty)
        row[names.policy] = f"{mean_score(group, 'accuracy')}/{mean_score(group, 'best_accuracy')}"
    return list(rows.values())


def defenses() -> list[Row]:
    rows: list[Row] = []
    for surrogate, defense in [
        *(("GraphSAGE", name) for name in DEFENSES),
        ("GIUNet", "none"),
        ("GIC", "none"),
    ]:
        usual = surrogate == "GraphSAGE"
        row = {"defense": defense if usual else f"{defense}, {surrogate}"}
        for dataset in DATASETS:
            results = "clones" if usual else "other-clones"
            ours = mean_score(get(results, dataset=dataset, policy=defense, attack=surrogate), "accuracy")
            row[dataset] = ours + _paper("soft", dataset, defense, SURROGATES.index(surrogate))
        rows.append(row)
    majority = {name: mean_score(get("clones", dataset=name), "majority_rate") for name in DATASETS}
    return [*rows, {"defense": "(majority class)"} | majority]


def honest_accuracy() -> list[Row]:
    rows: list[Row] = []
    for policy in ("none", "published", "reprogram", "RandP, hard", "P-poison, hard"):
        row = {"defense": policy.replace("hard", "labels may change")}
        for column, dataset in enumerate(DATASETS):
            folds = get("clones", dataset=dataset, policy=policy).utilities
            ours = 100 * mean(fold.accuracy for fold in folds)
            row[dataset] = f"{ours:.1f}" + _paper("utility", "accuracy", policy, column)
        rows.append(row)
    return rows


def collab() -> list[Row]:
    return [
        {
            "defense": name,
            "surrogate accuracy": score(get("collab", policy=name), "accuracy") + _paper("collab", name, 0),
            "honest accuracy": get("collab", policy=name).honest("accuracy") + _paper("collab", name, 1),
        }
        for name in ("none", "published", "reprogram")
    ]
