"""Where a chart of fidelity against queries puts its lines. `templates/chart.j2` draws them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from gmlaas.auditing.report import Point

LABEL_HEIGHT = 27


@dataclass(frozen=True)
class Axes:
    """Queries on a log scale, from 10 to the horizon."""

    horizon: int
    left: int = 36
    right: int = 236
    top: int = 12
    bottom: int = 172
    least: int = 10

    def x(self, queries: int) -> float:
        share = math.log(max(queries, self.least) / self.least) / math.log(self.horizon / self.least)
        return round(self.left + share * (self.right - self.left), 1)

    def y(self, fidelity: float) -> float:
        return round(self.bottom - fidelity * (self.bottom - self.top), 1)

    @property
    def ticks(self) -> list[int]:
        powers = [10**power for power in range(1, len(str(self.horizon)))]
        return powers[:: 1 + (len(powers) > 4) + (len(powers) > 6)]

    def steps(self, line: Sequence[Point]) -> str:
        """An SVG path. Nothing is known between checkpoints, so each copy stays the best until the next."""
        (queries, fidelity), *later = line
        rises = "".join(f"H{self.x(queries)}V{self.y(fidelity)}" for queries, fidelity in later)
        return f"M{self.x(queries)} {self.y(fidelity)}{rises}H{self.right}"

    def label_heights(self, scores: Sequence[float]) -> list[float]:
        """Beside the end of each line, but clear of the label above."""
        heights, above = {}, -math.inf
        for number in sorted(range(len(scores)), key=lambda number: -scores[number]):
            heights[number] = above = max(self.y(scores[number]), above + LABEL_HEIGHT)
        return [heights[number] for number in range(len(scores))]
