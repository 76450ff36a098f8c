"""The results as Markdown."""

from statistics import median
from typing import NamedTuple

from benchmarks.peers import BASELINE
from benchmarks.timing import Timing


class Cell(NamedTuple):
    workload: str
    connections: int | None  # None for a model with no server
    name: str


def markdown(timings: dict[Cell, list[Timing]]) -> str:
    """One row for each cell, with the median of its rounds."""
    rows = [
        "| workload | connections | server | requests/s | slowest and fastest round | over textbook "
        "| p50 ms | p99 ms |",
        "| --- | ---: | --- | ---: | ---: | ---: | ---: | ---: |",
    ]
    for cell, rounds in timings.items():
        rates, gain = [timing.per_second for timing in rounds], ""
        if baseline := timings.get(cell._replace(name=BASELINE)):
            gain = f"{median(rates) / median(timing.per_second for timing in baseline):.1f}x"
        p50, p99 = median(timing.p50_ms for timing in rounds), median(timing.p99_ms for timing in rounds)
        rows.append(
            f"| {cell.workload} | {cell.connections or ''} | {cell.name} | {median(rates):,.0f} "
            f"| {min(rates):,.0f} to {max(rates):,.0f} | {gain} | {p50:.2f} | {p99:.2f} |"
        )
    return "\n".join(rows)
