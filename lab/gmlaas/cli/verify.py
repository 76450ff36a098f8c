"""The command that traces a copy."""

from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import orjson
from rich import box
from rich.console import Console
from rich.table import Table
from typer import Argument, Option

import gmlaas
from gmlaas.cli.deployments import Headers, Inputs, ModelName, OutputName, input_names

if TYPE_CHECKING:
    from gmlaas.verification import Verdict

SHOWN = 20  # keys in the table, besides any more that are named


def verify(
    victim: Annotated[Path, Option(metavar="MODEL_DIR", help="As it was served, with tiebreak or dawn.")],
    suspect: Annotated[
        str | None,
        Argument(
            metavar="SUSPECT_DIR|URL|ANSWERS",
            help="A model's or run's folder, a server, or a file of answers.",
        ),
    ] = None,
    redis: Annotated[
        str | None, Option(metavar="URL", envvar="GMLAAS_REDIS", help="The server's, if it had one.")
    ] = None,
    state_dir: Annotated[Path | None, Option(help="Else the server's state folder. [.gmlaas]")] = None,
    level: Annotated[float, Option(help="The chance allowed of naming any innocent key.")] = 0.01,
    max_items: Annotated[
        int | None, Option(help="Of each key, to ask the suspect. [500; 2000 with dawn]")
    ] = None,
    send_features_of: Annotated[
        list[str] | None,
        Option(metavar="ID|NAME", help="A key whose features a URL or a file of probes may get. Repeat it."),
    ] = None,
    trust: Annotated[bool, Option("--trust", help="Open a suspect's folder that runs its own code.")] = False,
    page: Annotated[
        Path | None,
        Option(metavar="FILE", help="The page of evidence. [evidence-TIME.html; none with --json]"),
    ] = None,
    probes: Annotated[
        Path | None, Option(metavar="FILE", help="Write what to ask an API of another shape, and stop.")
    ] = None,
    neighbourhoods: Annotated[
        bool, Option("--neighbourhoods", help="With --probes: give hosted items as graphs, not by id.")
    ] = False,
    model: ModelName = None,
    key_file: Annotated[Path | None, Option(help="With a URL: your key for it.")] = None,
    headers: Headers = None,
    inputs: Inputs = None,
    output: OutputName = None,
    classes: Annotated[
        int | None, Option(min=1, help="With a URL: its number of classes. [the victim's]")
    ] = None,
    json: Annotated[bool, Option("--json")] = False,
) -> None:
    """Test whether a model was copied from your API, and through which key."""
    options = dict(locals())
    if not (options.pop("json") or page or probes):
        page = Path(f"evidence-{datetime.now(UTC):%Y%m%d-%H%M%S-%f}"[:-3] + ".html")
    options |= {"page": page, "inputs": input_names(inputs), "send_features_of": send_features_of or ()}
    verdicts = gmlaas.verify(**options)
    if json:
        print(orjson.dumps([verdict.model_dump() for verdict in verdicts]).decode())
    elif verdicts:
        _show(verdicts, level)
        print(f"The evidence, and what it does not show, is in {page}")


def _show(verdicts: "list[Verdict]", level: float) -> None:
    table = Table("id", "name", "the suspect", "p-value", "trained on it", box=box.SIMPLE_HEAD)
    table.columns[0].no_wrap = True
    shown = [key for place, key in enumerate(verdicts) if place < SHOWN or key.trained_on]
    for key in shown:
        table.add_row(
            key.id, key.name, key.finding, f"{key.p_value:.2g}", "yes" if key.trained_on else "not shown"
        )
    Console(markup=False, emoji=False).print(table)
    if more := len(verdicts) - len(shown):
        print(f"--json also lists {more:,} less likely keys.")
    answer = "yes" if verdicts[0].copied else "not shown"
    print(f"Copied from this API, through any keys: {answer} (p = {verdicts[0].pooled_p_value:.2g}).")
    print(f"The p-values are corrected for the number of keys. The level is {level:g}.")
