"""Fill the tables of docs/matrix.md from the result files."""

from collections.abc import Callable
from functools import partial

from pages import DOCS, RESULTS, Tables, fill, study

from gmlaas.experiments.cell import read_records
from gmlaas.experiments.summary import Group
from gmlaas.experiments.tables import Row
from gmlaas.experiments.tradeoff import holds_real_data, strongest

PAGE = DOCS / "matrix.md"


def percent(group: Group, score: str) -> str:
    return f"{100 * group.mean(score):.1f}"


def best_and_last(group: Group) -> str:
    return f"{group.percent(lambda result: result.best_fidelity)} ({percent(group, 'fidelity')})"


def answered(group: Group) -> str:
    """The mean number of queries, and on how many seeds every key was flagged, if not on all."""
    seeds = len(group.results)
    note = "" if group.flagged == seeds else f" ({group.flagged} of {seeds} flagged)"
    return f"{group.mean('queries'):,.0f}{note}"


def by_policy(name: str) -> list[Row]:
    """Of a study on one dataset."""
    rows: dict[str, dict[str, object]] = {}
    for group in study(name):
        names = group.cell.names
        rows.setdefault(names.attack, {"attacker": names.attack})[names.policy] = best_and_last(group)
    for group in study(name):
        if group.cell.names.policy == "guard":
            rows[group.cell.names.attack]["queries under guard"] = answered(group)
    majority = {group.cell.names.policy: percent(group, "majority_fidelity") for group in study(name)}
    return [*rows.values(), {"attacker": "(majority class)", **majority, "queries under guard": ""}]


def data_free() -> list[Row]:
    columns: dict[str, tuple[str, Callable[[Group], str]]] = {
        "none": ("none", best_and_last),
        "guard": ("guard", best_and_last),
        "majority class": ("guard", partial(percent, score="majority_fidelity")),
        "queries under guard": ("guard", answered),
    }
    rows: dict[tuple[str, str], dict[str, object]] = {}
    for title, (policy, shown) in columns.items():
        for group in study("guard-data-free"):
            if (names := group.cell.names).policy == policy:
                first: dict[str, object] = {"dataset": names.dataset, "attacker": names.attack}
                rows.setdefault((names.dataset, names.attack), first)[title] = shown(group)
    return list(rows.values())


def real_data() -> list[Row]:
    return [
        {"dataset": group.cell.names.dataset, "policy": group.cell.names.policy}
        | {f"at {budget}": group.within(budget) for budget in (50, 100, 200)}
        | {"majority class": percent(group, "majority_fidelity")}
        for group in study("guard-real-data")
    ]


def best() -> list[Row]:
    """For each policy, the strongest attack at each level of knowledge."""
    rows: list[Row] = []
    for policy in dict.fromkeys(group.cell.names.policy for group in study("matrix")):
        tried = [group for group in study("matrix") if group.cell.names.policy == policy]
        row = {"policy": policy, "benign accuracy": tried[0].benign("accuracy")}
        for title, real in {"without real data": False, "with real data": True}.items():
            winner = strongest(group for group in tried if holds_real_data(group.cell) == real)
            row[f"best attack {title}"] = f"{percent(winner, 'best_fidelity')} ({winner.cell.names.attack})"
        rows.append(row)
    return rows


def matrix() -> list[Row]:
    rows: dict[str, dict[str, object]] = {}
    for record in read_records(RESULTS / "matrix"):
        names, result = record.cell.names, record.result
        row = rows.setdefault(names.policy, {"policy": names.policy})
        row[names.attack] = f"{100 * result.best_fidelity:.0f}" if result else "-"
    return list(rows.values())


TABLES: Tables = {
    "data-free": data_free,
    "keys": partial(by_policy, "guard-keys"),
    "graphs": partial(by_policy, "guard-graphs"),
    "real data": real_data,
    "best": best,
    "matrix": matrix,
}

if __name__ == "__main__":
    fill(PAGE, TABLES)
