"""The attacker's commands."""

import sys
from pathlib import Path
from typing import Annotated, Any, Literal

from rich import box
from rich.console import Console
from rich.table import Table
from typer import Argument, Exit, Option

import gmlaas
from gmlaas.cli.deployments import Headers, Inputs, OutputName, input_names
from gmlaas.cli.options import Assignments, ListFlag, settings_of
from gmlaas_shared.card import Task
from gmlaas_shared.errors import ServerError
from gmlaas_shared.models.imported import Returns
from gmlaas_shared.outputs import DEFAULT_KIND, output_kind

DEFAULT_METHOD = "boundary"


def _no_card(description: str, **options: Any) -> Any:
    return Option(help=description, rich_help_panel="For a server with no card", **options)


def attack(
    url: Annotated[str, Argument(envvar="GMLAAS_URL", help="A service that you own or may test.")],
    budget: Annotated[int, Option(min=1, help="Queries to spend at most.")],
    out: Annotated[Path, Option(help="The run folder to create.")],
    method: Annotated[
        str | None, Option(help=f"One from --list, or package.module:Class. [{DEFAULT_METHOD}]")
    ] = None,
    model: Annotated[
        str | None, Option(help="Needed where the server has several. Or NAME/versions/N.")
    ] = None,
    seed: Annotated[int, Option(min=0, max=2**63 - 1)] = 0,
    settings: Assignments = None,
    pool: Annotated[str | None, Option(metavar="NAME|PATH", help="Data, for methods that use some.")] = None,
    victim: Annotated[
        Path | None, Option(help="The model's folder, to keep its test items out of the pool.")
    ] = None,
    resume: Annotated[
        bool, Option("--resume", help="Continue the run in --out, paying for nothing twice.")
    ] = False,
    key_file: Annotated[Path | None, Option(help="Keys, one a line, in place of GMLAAS_API_KEY.")] = None,
    headers: Headers = None,
    inputs: Inputs = None,
    output: OutputName = None,
    classes: Annotated[int | None, _no_card("How many classes, labels or values. Needed.")] = None,
    feature_range: Annotated[tuple[float, float] | None, _no_card("Needed.", metavar="LOW HIGH")] = None,
    features: Annotated[int | None, _no_card("If its metadata gives no width for x.")] = None,
    task: Annotated[Task | None, _no_card("If its inputs do not show it.")] = None,
    kind: Annotated[Literal["classes", "labels", "values"], _no_card("What it predicts.")] = "classes",
    returns: Annotated[Returns | None, _no_card("What its scores are. (detected)")] = None,
    edge_features: Annotated[int | None, _no_card("If its metadata gives no width for edge_attr.")] = None,
    edge_range: Annotated[
        tuple[float, float] | None, _no_card("Of edge_attr. By default, the features'.", metavar="LOW HIGH")
    ] = None,
    edge_types: Annotated[int | None, _no_card("How many, if it takes edge_type.")] = None,
    resplit: Annotated[
        bool,
        Option("--resplit", help="Split a request that no key can pay for, or send it without its edges."),
    ] = False,
    list_methods: ListFlag = False,
) -> None:
    """Copy a served model through its API."""
    options = dict(locals())
    if options.pop("list_methods"):
        from gmlaas.cli.catalogue import show_attacks

        show_attacks(method)
        return
    options |= {"method": method or DEFAULT_METHOD, "settings": settings_of(settings)}
    options["inputs"] = input_names(inputs)
    try:
        run = gmlaas.attack(**options)
    except KeyboardInterrupt:
        print("interrupted; the same command with --resume continues", file=sys.stderr)
        raise Exit(130) from None
    except ServerError as error:
        if (out / "run.json").exists():
            raise ServerError(f"{error}; the same command with --resume continues") from None
        raise
    assert run.traffic is not None
    traffic = run.traffic
    counted = "" if run.server_queries is None else f" (server counted {run.server_queries})"
    latency = ", ".join(f"{name} {value:.1f}" for name, value in traffic.latency_ms.items())
    print(
        f"{run.status}: {traffic.queries} queries{counted}, {traffic.requests} requests, {run.seconds:.1f} s"
    )
    print(f"  {traffic.bytes_sent / 1e6:.2f} MB sent, {traffic.bytes_received / 1e6:.2f} MB received")
    if latency:
        print(f"  latency in ms: {latency}; throttled for {traffic.throttled_seconds:.0f} s")
    if run.status == "flagged":
        print("  the server flagged the key; --resume continues once it is cleared, but may be flagged again")
        if not traffic.queries:
            print("  no query was answered, so the surrogate gives one class to everything")
    if run.allowed < budget:
        print(f"  planned for the {run.allowed} queries that the key had left; spending more takes a new run")
    for name, value in run.notes.items():
        print(f"  {name.replace('_', ' ')}: {value:.3g}")
    print(f"  surrogate in {out / 'surrogate'}")


def evaluate(
    run: Annotated[Path, Argument(metavar="RUN_DIR")],
    victim: Annotated[Path, Option(help="The folder of the model that was attacked.")],
    json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Score a run's checkpoints on the victim's test set."""
    result = gmlaas.evaluate(run, victim)
    if json:
        print(result.model_dump_json())
        return
    from gmlaas_shared.models.folder import read_info  # it loads torch

    spec = read_info(victim).spec
    table = Table(box=box.SIMPLE_HEAD)
    for heading in ("queries", "fidelity", output_kind(spec).agreement_name):
        table.add_column(heading, justify="right")
    for score in result.checkpoints:
        table.add_row(f"{score.queries:,}", f"{score.fidelity:.1%}", f"{score.accuracy:.1%}")
    table.add_section()
    table.add_row("victim", "", f"{result.victim_accuracy:.1%}")
    constant = "majority class" if spec.kind == DEFAULT_KIND else "constant answer"
    table.add_row(constant, f"{result.majority_fidelity:.1%}", f"{result.majority_rate:.1%}")
    Console().print(table)
    if result.left_out:
        print(f"{result.left_out:,} test items are not scored, because the attack's pool held them")
    print(f"{result.method} ({result.status}): {result.fidelity:.1%} fidelity at {result.queries:,} queries")
