"""What `boundary` and `active` get from undefended victims, and the victims themselves."""

from statistics import mean

from experiments.tables import trident
from experiments.tables.records import NOT_RUN, find, get, mean_score, score, select, stored, study
from gmlaas.experiments.tables import Row


def headline() -> list[Row]:
    rows: list[Row] = []
    for column, dataset in enumerate(trident.DATASETS[:4]):
        ours = find("computers", dataset=dataset) or get("gcn", dataset=dataset, attack="TRIDENT")
        default = get("boundary", dataset=dataset, attack="boundary")
        guarded = find("guard-data-free", dataset=dataset, attack="boundary", policy="guard")
        rows.append(
            {
                "dataset": dataset,
                "majority class": mean_score(default, "majority_fidelity"),
                "TRIDENT, as published": f"{trident.PAPER['node']['gcn']['TRIDENT'][column][1]:.2f}",
                "our TRIDENT": f"{mean_score(ours, 'fidelity')} at {ours.cell.budget:,} queries",
                "boundary, the default": f"{mean_score(default, 'fidelity')} at {default.cell.budget:,}",
                "boundary against guard": mean_score(guarded, "best_fidelity") if guarded else NOT_RUN,
            }
        )
    return rows


def boundary() -> list[Row]:
    return [
        {
            "dataset": group.cell.names.dataset,
            "victim accuracy": mean_score(group, "victim_accuracy"),
            "majority class": mean_score(group, "majority_fidelity"),
            "queries to 90%": group.reach(0.9),
            "boundary": score(group),
            "noise": score(get("boundary", dataset=group.cell.names.dataset, attack="noise")),
        }
        for group in select("boundary", attack="boundary")
    ]


def other_victims() -> list[Row]:
    rows: list[Row] = []
    for group in study("boundary-victims") + study("boundary-policies"):
        names = group.cell.names
        words = [names.dataset, names.victim, names.policy, names.attack.removeprefix("boundary").strip()]
        rows.append(
            {
                "case": ", ".join(word for word in words if word not in ("", "no defense")),
                "majority class": mean_score(group, "majority_fidelity"),
                "at 2,000": group.within(2000),
                "at 10,000": score(group),
            }
        )
    return rows


def active() -> list[Row]:
    return [
        {"choice": name} | {group.cell.names.dataset: score(group) for group in select("active", attack=name)}
        for name in ("active", "at random")
    ]


def graph_victims() -> list[Row]:
    return [
        {
            "dataset": dataset,
            "folds": len(folds),
            "test accuracy": f"{100 * mean(fold['accuracy'] for fold in folds):.1f}",
            "majority class": f"{100 * mean(fold['majority_rate'] for fold in folds):.1f}",
        }
        for dataset, folds in stored("graph-victims.json").items()
    ]
