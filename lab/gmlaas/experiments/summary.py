"""Records grouped over seeds, and the figures that tables show for a group."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import mean, stdev

from gmlaas.experiments.cell import Cell, Names, Record
from gmlaas.trials.evaluation import Evaluation
from gmlaas.trials.honest import HonestCost


@dataclass(frozen=True)
class Group:
    """The finished cells that differ only in their seed."""

    cell: Cell  # the first
    results: list[Evaluation]
    utilities: list[HonestCost]  # empty unless the study measures them

    @property
    def flagged(self) -> int:
        """The seeds whose attack ended because the server flagged its keys."""
        return sum(result.status == "flagged" for result in self.results)

    def percent(self, share: Callable[[Evaluation], float]) -> str:
        return spread([100 * share(result) for result in self.results], ".1f")

    def mean(self, field: str) -> float:
        """Of a field that differs between seeds only where they have folds of their own."""
        return float(mean(getattr(result, field) for result in self.results))

    def honest(self, field: str, style: str = ".1f", scale: float = 100) -> str:
        return spread([scale * getattr(utility, field) for utility in self.utilities], style)

    def within(self, budget: int) -> str:
        """Fidelity at the last checkpoint that cost no more than `budget`."""
        scores = [[s.fidelity for s in result.checkpoints if s.queries <= budget] for result in self.results]
        if budget > self.cell.budget or not all(scores):
            return "-"
        return spread([100 * s[-1] for s in scores], ".1f")

    def reach(self, fidelity: float) -> str:
        """Queries at the first checkpoint with this fidelity."""
        firsts = [
            next((s.queries for s in r.checkpoints if s.fidelity >= fidelity), None) for r in self.results
        ]
        reached = [queries for queries in firsts if queries is not None]
        if not reached:
            return "not reached"
        return spread(reached, ",.0f") + f" ({len(reached)} of {len(firsts)})" * (len(reached) < len(firsts))

    def curve(self, score: str) -> list[tuple[float, float]]:
        """The mean score by queries, each seed counting with its latest checkpoint."""
        runs = [result.checkpoints for result in self.results]
        start = max(run[0].queries for run in runs)
        return [
            (queries, mean(getattr([s for s in run if s.queries <= queries][-1], score) for run in runs))
            for queries in sorted({s.queries for run in runs for s in run if s.queries >= start})
        ]


def groups_of(records: Iterable[Record]) -> list[Group]:
    grouped: dict[tuple[Names, int], list[Record]] = defaultdict(list)
    for record in records:
        if record.result:
            grouped[record.cell.names, record.cell.budget].append(record)
    return [
        Group(same[0].cell, [r.result for r in same if r.result], [r.utility for r in same if r.utility])
        for same in grouped.values()
    ]


def spread(values: Sequence[float], style: str) -> str:
    """The mean and, given several values, the sample deviation."""
    return format(mean(values), style) + (f" ± {stdev(values):{style}}" if len(values) > 1 else "")
