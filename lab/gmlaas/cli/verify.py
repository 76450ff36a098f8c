"""The command that traces a copy."""

from pathlib import Path
from typing import Annotated

import orjson
from rich import box
from rich.console import Console
from rich.table import Table
from typer import Argument, Option

import gmlaas


def verify(
    suspect: Annotated[Path, Argument(metavar="SUSPECT_DIR", help="A model's folder, or a run's.")],
    victim: Annotated[Path, Option(metavar="MODEL_DIR", help="As it was served, with --defense dawn.")],
    redis: Annotated[
        str | None, Option(metavar="URL", envvar="GMLAAS_REDIS", help="The server's, if it had one.")
    ] = None,
    state_dir: Annotated[Path | None, Option(help="Else the server's state folder. [.gmlaas]")] = None,
    level: Annotated[float, Option(help="The chance allowed of naming any innocent key.")] = 0.01,
    json: Annotated[bool, Option("--json")] = False,
) -> None:
    """Test whether a model was trained on a key's watermarked answers."""
    verdicts = gmlaas.verify(suspect, victim, redis=redis, state_dir=state_dir, level=level)
    if json:
        print(orjson.dumps([verdict.model_dump() for verdict in verdicts]).decode())
        return
    table = Table("id", "name", "marks", "controls", "p-value", "trained on it", box=box.SIMPLE_HEAD)
    table.columns[0].no_wrap = True
    for key in verdicts:
        answer = "yes" if key.trained_on else "not shown"
        table.add_row(key.id, key.name, str(key.marks), str(key.controls), f"{key.p_value:.2g}", answer)
    Console(markup=False, emoji=False).print(table)
    print(f"The p-values are corrected for the number of keys. The level is {level:g}.")
