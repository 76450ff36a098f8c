"""The referee's commands."""

from pathlib import Path
from typing import Annotated

from rich import box
from rich.console import Console
from rich.table import Table
from typer import Option

import gmlaas


def demo(
    dataset: str = "digits",
    out: Annotated[Path | None, Option(help="[a new folder under out/]")] = None,
    budget: Annotated[int, Option(min=100, help="Queries for each attack.")] = 10_000,
) -> None:
    """Train a victim, serve it, and copy it over HTTP with and without label flipping."""
    result = gmlaas.demo(dataset, out=out, budget=budget)
    table = Table("attack", "defense", box=box.SIMPLE_HEAD)
    for heading in ("queries", "fidelity", "best", "accuracy", "seconds"):
        table.add_column(heading, justify="right")
    for (method, defense), run in result.runs.items():
        shares = (f"{share:.1%}" for share in (run.fidelity, run.best_fidelity, run.accuracy))
        table.add_row(method, defense, f"{run.queries:,}", *shares, f"{run.seconds:.1f}")
    table.add_section()
    table.add_row("victim", "", "", "", "", f"{run.victim_accuracy:.1%}")
    table.add_row("majority class", "", "", f"{run.majority_fidelity:.1%}", "", f"{run.majority_rate:.1%}")
    Console().print(table)
    print("Fidelity is agreement with the undefended victim on its test nodes; best is over all checkpoints.")
    print(f"Plot: {result.plot}")
