"""Attacks against defenses, and what `guard` costs honest customers."""

from collections import defaultdict

from experiments.tables.records import get, mean_score, score, select, stored, study
from gmlaas.experiments.summary import Group
from gmlaas.experiments.tables import Row
from gmlaas.experiments.tradeoff import holds_real_data, strongest

FALSE_ALARM = 0.01  # guard's default
COMMON_ATTACKS = ("trident", "boundary", "boundary in range")


def _best(group: Group) -> str:
    return score(group, "best_fidelity")


def _answered(group: Group) -> str:
    """The mean number of queries, and on how many seeds every key was flagged, if not on all."""
    seeds = len(group.results)
    note = "" if group.flagged == seeds else f" ({group.flagged} of {seeds} flagged)"
    return f"{group.mean('queries'):,.0f}{note}"


def twenty_keys() -> list[Row]:
    name = "guard-keys"
    rows: dict[str, dict[str, object]] = {}
    for group in study(name):
        names = group.cell.names
        rows.setdefault(names.attack, {"attacker": names.attack})[names.policy] = _best(group)
    for group in select(name, policy="guard"):
        rows[group.cell.names.attack]["queries under guard"] = _answered(group)
    majority = {group.cell.names.policy: mean_score(group, "majority_fidelity") for group in study(name)}
    return [*rows.values(), {"attacker": "(majority class)", **majority, "queries under guard": ""}]


def padding() -> list[Row]:
    return [
        {"attacker": group.cell.names.attack, "guard": _best(group), "queries under guard": _answered(group)}
        for group in study("guard-padding")
    ]


def graphs() -> list[Row]:
    return [
        {
            "dataset": (names := group.cell.names).dataset,
            "attacker": names.attack,
            "none": _best(get("guard-graphs", dataset=names.dataset, policy="none", attack=names.attack)),
            "guard": _best(group),
            "majority class": mean_score(group, "majority_fidelity"),
            "queries under guard": _answered(group),
        }
        for group in select("guard-graphs", policy="guard")
    ]


def data_free() -> list[Row]:
    rows: list[Row] = []
    for dataset in dict.fromkeys(group.cell.names.dataset for group in study("guard-data-free")):
        guarded = select("guard-data-free", dataset=dataset, policy="guard")
        rows.append(
            {
                "dataset": dataset,
                "none": _best(strongest(select("guard-data-free", dataset=dataset, policy="none"))),
                "guard": _best(strongest(guarded)),
                "majority class": mean_score(guarded[0], "majority_fidelity"),
                "most queries under guard": _answered(max(guarded, key=lambda group: group.mean("queries"))),
            }
        )
    return rows


def real_data() -> list[Row]:
    return [
        {"dataset": group.cell.names.dataset}
        | {f"guard, at {budget}": group.within(budget) for budget in (50, 200)}
        | {
            "none, at 200": get("guard-real-data", dataset=group.cell.names.dataset, policy="none").within(
                200
            )
        }
        for group in select("guard-real-data", policy="guard")
    ]


def matrix() -> list[Row]:
    """For each policy, some common attacks, and the strongest at each level of knowledge."""
    rows: list[Row] = []
    for policy in dict.fromkeys(group.cell.names.policy for group in study("matrix")):
        tried = select("matrix", policy=policy)
        row = {"policy": policy, "honest accuracy": tried[0].honest("accuracy")}
        by_attack = {group.cell.names.attack: _best(group) for group in tried}
        row |= {attack: by_attack.get(attack, "refused") for attack in COMMON_ATTACKS}
        for title, real in {"without real data": False, "with real data": True}.items():
            winner = strongest(group for group in tried if holds_real_data(group.cell) == real)
            row[f"best {title}"] = f"{_best(winner)} ({winner.cell.names.attack})"
        rows.append(row)
    return rows


def false_alarms() -> list[Row]:
    """The percentage of keys flagged while others attack, for the worse way to send the items."""
    victims = stored("benign/outcomes.json")
    shares: dict[str, dict[str, float]] = defaultdict(lambda: dict.fromkeys(victims, 0.0))
    for victim, counts in victims.items():
        for count in counts:
            row = shares[count["customer"]]
            row[victim] = max(row[victim], count["flagged"] / count["keys"])
    shown = {customer: row for customer, row in shares.items() if max(row.values()) > FALSE_ALARM}
    others = [row for customer, row in shares.items() if customer not in shown]
    shown[f"the worst of {len(others)} other kinds"] = {
        victim: max(row[victim] for row in others) for victim in victims
    }
    return [
        {"customer": customer} | {victim: f"{100 * share:.1f}" for victim, share in row.items()}
        for customer, row in shown.items()
    ]
