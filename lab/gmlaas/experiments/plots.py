"""Scores against queries, and the look that a study's plots share."""

import textwrap
from collections import defaultdict
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter, StrMethodFormatter

from gmlaas.experiments.summary import Group

DASHES = ("-", "--", ":", "-.")
MAJORITY_LINE: dict[str, Any] = {"color": "grey", "linewidth": 1, "linestyle": (0, (1, 3))}
DPI = 110

Curve = tuple[Group, str, str]  # with a name, which picks the colour, and a variant, which picks the dashes


def plot_curves(path: Path, groups: list[Group], score: str, majority_score: str) -> None:
    panels = _panels(groups)
    columns = min(len(panels), 2 if len(panels) == 4 else 3)
    rows = -(-len(panels) // columns)
    figure = Figure(figsize=(max(7.5, 4.2 * columns), 3.4 * rows + 1.2), layout="constrained")
    every = [curve for curves in panels.values() for curve in curves]
    names = list(dict.fromkeys(name for _, name, _ in every))
    variants = list(dict.fromkeys(variant for _, _, variant in every))
    legend: dict[str, Any] = {}
    for index, (title, curves) in enumerate(panels.items()):
        axes = figure.add_subplot(rows, columns, index + 1)
        for group, name, variant in curves:
            label = plain(f"{name}, {variant}" if len(variants) > 1 else name)
            # Past ten names the colours repeat, so the dashes move on.
            dashes = DASHES[(variants.index(variant) + names.index(name) // 10) % len(DASHES)]
            colour, points = f"C{names.index(name)}", group.curve(score)
            if answered := [point for point in points if point[0] > 0]:
                queries, scores = zip(*answered, strict=True)
                size = 4 if len(answered) > 1 else 10  # a lone point has no line to show it
                (legend[label],) = axes.plot(
                    queries, scores, color=colour, linestyle=dashes, marker=".", markersize=size
                )
            else:  # a logarithmic axis has no 0, so this goes on its left edge
                edge = axes.get_yaxis_transform()
                (cross,) = axes.plot(0, points[-1][1], "x", color=colour, transform=edge, clip_on=False)
                legend[f"{label} (no query answered)"] = cross
        if not any(queries for group, _, _ in curves for queries, _ in group.curve(score)):
            axes.set_xlim(1, 1000)  # there is nothing to scale it by
        floor = axes.axhline(curves[0][0].mean(majority_score), **MAJORITY_LINE)
        axes.set(xscale="log", xlabel="queries", ylabel=score, ylim=(0, 1.01))
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        style_panel(axes, textwrap.fill(title, 40))
    legend["majority class"] = floor
    for across in range(max(3, columns + 1), 0, -1):  # as many columns as the labels leave room for
        box = figure.legend(legend.values(), legend, loc="outside lower center", ncols=across, frameon=False)
        if across == 1 or box.get_window_extent().width <= figure.bbox.width:
            break
        box.remove()
    figure.savefig(path, dpi=DPI)


def _panels(groups: list[Group]) -> dict[str, list[Curve]]:
    """By title."""
    policies, attacks = ({getattr(group.cell.names, by) for group in groups} for by in ("policy", "attack"))
    panels: dict[str, list[Curve]] = defaultdict(list)
    for group in groups:
        names = group.cell.names
        title, attack = f"{names.dataset}, {names.victim}", f"{names.attack} {names.variant}".strip()
        if len(policies) <= len(DASHES):
            panels[title].append((group, attack, names.policy))
        elif len(policies) > len(attacks):  # too many for one panel, so the rarer of the two gets its own
            panels[f"{title}, {attack}"].append((group, names.policy, ""))
        else:
            panels[f"{title}, {names.policy}"].append((group, attack, ""))
    return panels


def style_panel(axes: Axes, title: str) -> None:
    axes.set_title(plain(title), fontsize=11)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def plain(text: str) -> str:
    """Matplotlib would read a user's dollar signs as mathematics."""
    return text.replace("$", r"\$")
