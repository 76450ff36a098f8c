"""What each policy costs honest clients, against what the best attack on it still gets."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from gmlaas.experiments.cell import Cell
from gmlaas.experiments.plots import DPI, MAJORITY_LINE, plain, style_panel
from gmlaas.experiments.summary import Group
from gmlaas_attacker.attacks import build_attack

MARKERS = "osD^vPX"


def holds_real_data(cell: Cell) -> bool:
    attack = build_attack(cell.method, cell.settings)
    return attack.knowledge == "real data" or attack.real_share > 0


def strongest(groups: Iterable[Group], score: str = "best_fidelity") -> Group:
    return max(groups, key=lambda group: group.mean(score))


def plot_tradeoff(path: Path, groups: list[Group]) -> None:
    """A row of panels per victim: attackers without real data, then those with it."""
    panels: dict[tuple[str, bool], dict[str, list[Group]]] = defaultdict(lambda: defaultdict(list))
    for group in groups:
        names = group.cell.names
        panels[f"{names.dataset}, {names.victim}", holds_real_data(group.cell)][names.policy].append(group)
    victims, kinds = list(dict.fromkeys(victim for victim, _ in panels)), sorted({real for _, real in panels})
    policies = list(dict.fromkeys(group.cell.names.policy for group in groups))
    height = 3.8 * len(victims) + 0.6 + 0.07 * len(policies)
    figure = Figure(figsize=(max(7.5, 5.5 * len(kinds)), height), layout="constrained")
    grid = figure.subplots(len(victims), len(kinds), squeeze=False, sharey="row")
    legend: dict[str, Any] = {}
    for (victim, real), attacks in panels.items():
        axes = grid[victims.index(victim), kinds.index(real)]
        for policy, tried in attacks.items():
            best, index = strongest(tried), policies.index(policy)
            # Hollow markers, since policies that change nothing share a point.
            (legend[plain(policy)],) = axes.plot(
                best.mean("best_fidelity"),
                sum(cost.accuracy for cost in best.utilities) / len(best.utilities),
                MARKERS[index % len(MARKERS)],
                color=f"C{index}",
                fillstyle="none",
                markersize=9,
                markeredgewidth=1.8,
            )
        floor = axes.axvline(best.mean("majority_fidelity"), **MAJORITY_LINE)
        axes.set(xlabel="best attack's fidelity", ylabel="honest accuracy", xlim=(0, 1.03))
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=1))
        style_panel(axes, f"{victim}: attackers {'with' if real else 'without'} real data")
    legend["majority class"] = floor
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=2 + len(kinds), frameon=False)
    figure.savefig(path, dpi=DPI)
