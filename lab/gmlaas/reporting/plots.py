"""Scores against queries."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter, StrMethodFormatter

DASHES = ("-", "--", ":", "-.")


@dataclass(frozen=True)
class Curve:
    name: str  # picks the colour
    points: Sequence[tuple[float, float]]  # queries and score
    variant: str = ""  # picks the dashes


def plot_curves(
    path: Path, panels: Mapping[str, Sequence[Curve]], score: str, floors: Mapping[str, float]
) -> None:
    """One panel per title, each with the majority class's score from `floors`."""
    columns = min(len(panels), 2 if len(panels) == 4 else 3)
    rows = -(-len(panels) // columns)
    figure = Figure(figsize=(max(7.5, 4.2 * columns), 3.4 * rows + 1.2), layout="constrained")
    every = [curve for curves in panels.values() for curve in curves]
    names, variants = (
        list(dict.fromkeys(c.name for c in every)),
        list(dict.fromkeys(c.variant for c in every)),
    )
    legend: dict[str, Any] = {}
    for index, (title, curves) in enumerate(panels.items()):
        axes = figure.add_subplot(rows, columns, index + 1)
        for curve in curves:
            label = f"{curve.name}, {curve.variant}" if len(variants) > 1 else curve.name
            # Past ten names the colours repeat, so the dashes move on.
            dashes = DASHES[(variants.index(curve.variant) + names.index(curve.name) // 10) % len(DASHES)]
            colour = f"C{names.index(curve.name)}"
            if points := [point for point in curve.points if point[0] > 0]:
                queries, scores = zip(*points, strict=True)
                size = 4 if len(points) > 1 else 10  # a lone point has no line to show it
                (legend[plain(label)],) = axes.plot(
                    queries, scores, color=colour, linestyle=dashes, marker=".", markersize=size
                )
            else:  # a logarithmic axis has no 0, so this goes on its left edge
                (legend[plain(f"{label} (no query answered)")],) = axes.plot(
                    0,
                    curve.points[-1][1],
                    "x",
                    color=colour,
                    transform=axes.get_yaxis_transform(),
                    clip_on=False,
                )
        if not any(queries for curve in curves for queries, _ in curve.points):
            axes.set_xlim(1, 1000)  # there is nothing to scale it by
        floor = axes.axhline(floors[title], color="grey", linewidth=1, linestyle=(0, (1, 3)))
        axes.set(xscale="log", xlabel="queries", ylabel=score, ylim=(0, 1.01))
        axes.set_title(plain(textwrap.fill(title, 40)), fontsize=11)
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    legend["majority class"] = floor
    for across in range(max(3, columns + 1), 0, -1):  # as many columns as the labels leave room for
        box = figure.legend(legend.values(), legend, loc="outside lower center", ncols=across, frameon=False)
        if across == 1 or box.get_window_extent().width <= figure.bbox.width:
            break
        box.remove()
    figure.savefig(path, dpi=110)


def plain(text: str) -> str:
    """Matplotlib would read a user's dollar signs as mathematics."""
    return text.replace("$", r"\$")
