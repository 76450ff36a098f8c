"""Where a chart of fidelity against queries puts its lines. `templates/chart.j2` draws them."""

import math
from dataclasses import dataclass

from gmlaas.auditing.report import Level


@dataclass(frozen=True)
class Axes:
    """Queries on a log scale, from 10 to the horizon."""

    horizon: int
    left: int = 40
    right: int = 322
    top: int = 10
    bottom: int = 190
    least: int = 10

    def x(self, queries: int) -> float:
        share = math.log(max(queries, self.least) / self.least) / math.log(self.horizon / self.least)
        return round(self.left + share * (self.right - self.left), 1)

    def y(self, fidelity: float) -> float:
        return round(self.bottom - fidelity * (self.bottom - self.top), 1)

    @property
    def ticks(self) -> list[int]:
        powers = [10**power for power in range(1, len(str(self.horizon)))]
        powers = powers[:: 1 + (len(powers) > 5)]
        return powers + [self.horizon] * (self.right - self.x(powers[-1]) > 50)

    def line(self, level: Level, spent: int) -> str:
        """The best copy so far, which stays the best until `spent` queries."""
        points = [*level.curve, (spent, level.curve[-1][1])]
        return " ".join(f"{self.x(queries)},{self.y(fidelity)}" for queries, fidelity in points)
