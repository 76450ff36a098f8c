"""The commands that end in a report."""

import time
from pathlib import Path
from typing import Annotated, Literal

from rich import box
from rich.console import Console
from rich.table import Table
from typer import Argument, Exit, Option

import gmlaas
from gmlaas.auditing.report import Clients, Report
from gmlaas.cli.options import Device
from gmlaas_shared.errors import GmlaasError

EXIT_CODES = {None: 0, "held": 0, "exceeded": 3, "undecided": 4}


def audit(
    model: Annotated[Path, Option(help="The model's folder, which is only read.")],
    out: Annotated[Path, Option(help="The folder to create, for the report and policy.toml.")],
    config: Annotated[
        Path | None, Option(help="The policy to audit, as for `gmlaas serve`.", envvar="GMLAAS_CONFIG")
    ] = None,
    traffic: Annotated[
        Path | None, Option(metavar="FILE", help="Your customers' requests, as JSON Lines of their bodies.")
    ] = None,
    budget: Annotated[int, Option(help="The attacker's queries, over all its keys.")] = 20_000,
    keys: Annotated[int, Option(help="The attacker's keys.")] = 20,
    price: Annotated[float, Option(help="Dollars per 1,000 queries.")] = 1.0,
    max_fidelity: Annotated[
        float | None,
        Option(help="Balanced, such as 0.8. Exit with 3 if a copy reaches it, or 4 if that stays open."),
    ] = None,
    knowledge: Annotated[
        Literal["data-free", "statistics", "foreign-data", "real-data"],
        Option(help="What the attacker holds, for --max-fidelity and the recommendation."),
    ] = "data-free",
    candidates: Annotated[
        str | None,
        Option(
            help="Changes to try, with commas, or none: labels, node-ids, budget, and the defenses that "
            "`gmlaas defend --list` calls candidates. [all that give no false answers]"
        ),
    ] = None,
    clients: Annotated[
        Clients | None, Option(help="Say subgraphs if none asks by id. [both ways, or as in --traffic]")
    ] = None,
    requests: Annotated[int, Option(help="That an honest key must get answered.")] = 300,
    max_loss: Annotated[float, Option(help="The accuracy that the worst-served client may lose.")] = 0.02,
    methods: Annotated[list[str] | None, Option("--method", help="Run this attack too. Repeatable.")] = None,
    pool: Annotated[
        str | None, Option(metavar="NAME|PATH", help="Another dataset, for the attacker.")
    ] = None,
    runs: Annotated[int, Option(help="Of each attack that decides a figure.")] = 3,
    seed: int = 0,
    jobs: Annotated[int | None, Option(help="Attacks to run at once. [the cores, up to 8]")] = None,
    device: Device = "cpu",
) -> None:
    """Find how cheaply your model is copied under your policy, and which policy to ship."""
    options = dict(locals())
    options |= {"candidates": _names(candidates), "methods": methods or []}
    report = gmlaas.audit(**options)
    _show(report, out)
    raise Exit(EXIT_CODES[report.gate])


def demo(
    dataset: str = "digits",
    out: Annotated[Path | None, Option(help="[a new folder under out/]")] = None,
    budget: Annotated[int, Option(min=100, help="Queries for each attack.")] = 3000,
    runs: Annotated[int, Option(min=1, help="Of the attacks that decide the verdict.")] = 3,
    device: Device = "cpu",
) -> None:
    """Train a victim, and audit it: serve it, copy it over HTTP, and try defenses."""
    out = out or Path(time.strftime("out/demo-%Y%m%d-%H%M%S"))
    _show(gmlaas.demo(dataset, out=out, budget=budget, runs=runs, device=device), out)


def experiment(
    file: Annotated[Path, Argument(metavar="FILE.toml")],
    out: Annotated[Path, Option(help="For tables and plots. Running again continues.")],
    cache: Annotated[Path | None, Option(help="Victims and finished cells, to share. [OUT/cache]")] = None,
    jobs: Annotated[int, Option(min=1, help="Cells to run at once, on one core each.")] = 1,
    dask: Annotated[str | None, Option(metavar="ADDRESS", help="Run cells on this Dask cluster.")] = None,
    redis: Annotated[str | None, Option(metavar="URL", help="Meter in this Redis, which is faster.")] = None,
    device: Device = "cpu",
) -> None:
    """Run a grid of dataset, victim, policy, attack and seed."""
    records = gmlaas.experiment(file, out=out, cache=cache, jobs=jobs, dask=dask, redis=redis, device=device)
    print((out / "summary.md").read_text("utf-8"))
    if failed := sum(record.error is not None for record in records):
        raise GmlaasError(f"{failed} of {len(records)} cells failed; the same command tries them again")


def _names(text: str | None) -> list[str] | None:
    if text is None:
        return None
    return [] if text == "none" else [name.strip() for name in text.split(",")]


def _show(report: Report, out: Path) -> None:
    from gmlaas.auditing.judging.figures import by_attack
    from gmlaas.auditing.page.wording import verdict
    from gmlaas.auditing.phrases import fidelity, percent, points, traces

    console, methods = Console(markup=False, highlight=False), report.options.methods
    table = Table("policy", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in (*methods, *report.given.levels, "honest loss"):
        table.add_column(heading, justify="right")
    for policy in (policy for policy in report.policies if policy.trials):
        named = {runs.name: runs.result.balanced for runs in by_attack(policy.trials, report.model)}
        table.add_row(
            policy.name + " (false answers)" * policy.lies,
            *(percent(named.get(method)) for method in methods),
            *(f"{fidelity(level)}\n{traces(level)}".strip() for level in policy.levels.values()),
            points(max(customer.loss for customer in policy.customers)),
        )
    table.add_section()
    guessing = [percent(report.model.guessing)] * (len(methods) + len(report.given.levels))
    table.add_row("majority class" if report.model.kind == "classes" else "constant answer", *guessing)
    console.print(table)
    console.print("The balanced fidelity of each attacker's copy, and the worst-served customer's loss.\n")
    console.print(*verdict(report), *(f"Warning: {warning}" for warning in report.warnings), sep="\n")
    print(f"\nReport: {out / 'report.html'}\nPolicy: {out / 'policy.toml'}")
