"""Attacks against defenses, as LaTeX tables that fit a page and need no package."""

from collections import defaultdict

from gmlaas.experiments import tables
from gmlaas.experiments.cell import Cell, Record
from gmlaas.experiments.summary import Group, groups_of

MAX_COLUMNS = 5  # of figures, in one table
FLAGGED = "†"
HONEST = "honest accuracy"


def matrices(records: list[Record]) -> str:
    """For each victim, a row for each policy and a column for each attack."""
    by_victim: dict[str, list[Record]] = defaultdict(list)
    for record in records:
        if not record.error:
            by_victim[f"{record.cell.names.dataset} ({record.cell.names.victim})"].append(record)
    return "\n".join(table for victim, own in by_victim.items() for table in _tables(victim, own))


def _tables(victim: str, records: list[Record]) -> list[str]:
    if not (groups := groups_of(records)):
        return []
    one_budget = len({record.cell.budget for record in records}) == 1
    attacks = list(dict.fromkeys(_attack(record.cell, one_budget) for record in records))
    figures = {record.cell.names.policy: dict.fromkeys(attacks, "--") for record in records}
    for record in records:
        if record.refused:
            figures[record.cell.names.policy][_attack(record.cell, one_budget)] = "refused"
    for group in groups:
        row = figures[group.cell.names.policy]
        best = group.percent(lambda result: result.best_fidelity).replace(" ", "")
        row[_attack(group.cell, one_budget)] = best + FLAGGED * bool(group.flagged)
        if group.utilities:
            row[HONEST] = group.honest("accuracy").replace(" ", "")

    columns = [HONEST] * any(group.utilities for group in groups) + attacks
    parts = [columns[start : start + MAX_COLUMNS] for start in range(0, len(columns), MAX_COLUMNS)]
    found = []
    for number, part in enumerate(parts):
        rows = [
            {"defense": policy} | {column: row.get(column, "--") for column in part}
            for policy, row in figures.items()
        ]
        caption = f"Attacks on {victim}, continued." if number else _caption(victim, groups, one_budget)
        found.append(tables.latex_float(rows, caption))
    return found


def _attack(cell: Cell, one_budget: bool) -> str:
    name = f"{cell.names.attack} {cell.names.variant}".strip()
    return name if one_budget else f"{name} ({cell.budget:,})"


def _caption(victim: str, groups: list[Group], one_budget: bool) -> str:
    first = groups[0]
    seeds = sorted({len(group.results) for group in groups})
    budget = f"within {first.cell.budget:,} queries" if one_budget else "within the queries in brackets"
    measure = f"percent fidelity on the {first.cell.split} split, at the best checkpoint {budget}"
    sentences = [f"Attacks on {victim}: {measure}."]
    if seeds == [1]:
        sentences.append("One seed.")
    else:
        sentences.append(f"Mean ± sample deviation over {' or '.join(map(str, seeds))} seeds.")
    sentences.append(f"The best constant answer gets {100 * first.mean('majority_fidelity'):.1f}.")
    if any(group.flagged for group in groups):
        sentences.append(f"{FLAGGED} The attack ended when its keys were flagged.")
    return " ".join(sentences)
