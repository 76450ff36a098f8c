"""`gmlaas keys`."""

from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import orjson
from rich import box
from rich.console import Console
from rich.table import Table
from typer import Argument, Option, Typer

import gmlaas

if TYPE_CHECKING:
    from gmlaas_shared.protocol.keyreport import KeyReport
    from gmlaas_shared.protocol.suspicion import Suspicion

app = Typer(help="Manage a running server's API keys.", no_args_is_help=True)

DEFAULT_URL = "http://127.0.0.1:8000"
Url = Annotated[str, Option(envvar="GMLAAS_URL")]
AdminKeyFile = Annotated[Path | None, Option(help="Else GMLAAS_ADMIN_KEY, else .gmlaas/admin.key.")]
Which = Annotated[str, Argument(metavar="ID|NAME")]


@app.command()
def create(
    name: str = "client",
    budget: Annotated[str | None, Option(metavar="N|off", help="Else the server's.")] = None,
    rate: Annotated[str | None, Option(help="Such as 100/s, or off. Else the server's.")] = None,
    url: Url = DEFAULT_URL,
    admin_key_file: AdminKeyFile = None,
) -> None:
    """Print a new key. It cannot be shown again."""
    with gmlaas.Keys(url, admin_key_file=admin_key_file) as keys:
        print(keys.create(name, budget=budget, rate=rate))


@app.command("list")
def list_keys(
    json: Annotated[bool, Option("--json")] = False,
    url: Url = DEFAULT_URL,
    admin_key_file: AdminKeyFile = None,
) -> None:
    """Show each key's use, how many of its answers were altered, and why any was flagged."""
    with gmlaas.Keys(url, admin_key_file=admin_key_file) as keys:
        reports = keys.list()
    if json:
        print(orjson.dumps([key.model_dump() for key in reports]).decode())
    else:
        _print(reports, explain_all=False)


@app.command()
def show(which: Which, url: Url = DEFAULT_URL, admin_key_file: AdminKeyFile = None) -> None:
    """Show a key's use, and the evidence against it."""
    with gmlaas.Keys(url, admin_key_file=admin_key_file) as keys:
        _print([keys.show(which)], explain_all=True)


@app.command()
def revoke(which: Which, url: Url = DEFAULT_URL, admin_key_file: AdminKeyFile = None) -> None:
    """End a key for good."""
    with gmlaas.Keys(url, admin_key_file=admin_key_file) as keys:
        print(f"revoked {keys.revoke(which).id}")


@app.command()
def reset(which: Which, url: Url = DEFAULT_URL, admin_key_file: AdminKeyFile = None) -> None:
    """Zero a key's counts, which renews its budget."""
    with gmlaas.Keys(url, admin_key_file=admin_key_file) as keys:
        usage = keys.reset(which)
    print(f"reset {usage.id}" + ", which stays revoked" * usage.revoked)


@app.command()
def clear(which: Which, url: Url = DEFAULT_URL, admin_key_file: AdminKeyFile = None) -> None:
    """Forget a key's flags and the evidence against it."""
    with gmlaas.Keys(url, admin_key_file=admin_key_file) as keys:
        usage = keys.clear(which)
    print(f"cleared {usage.id}" + ", which stays revoked" * usage.revoked)


def _print(reports: "list[KeyReport]", *, explain_all: bool) -> None:
    columns = "id", "name", "queries", "altered", "budget", "rate", "throttled", "suspicion", "state"
    table = Table(*columns, box=box.SIMPLE_HEAD, padding=0, show_edge=False)
    for column in table.columns:
        column.no_wrap, column.overflow = column.header != "name", "fold"
    for key in reports:
        limits = (
            "off" if key.budget is None else str(key.budget),
            f"{key.rate:g}/s" if key.rate else "off",
        )
        level = f"{int(100 * key.suspicions[0].level)}%" if key.suspicions else "-"
        state = "revoked" if key.revoked else "flagged" if key.flagged else "active"
        counts = str(key.queries), str(key.altered)
        table.add_row(key.id, key.name, *counts, *limits, str(key.throttled), level, state)
    Console(markup=False, emoji=False).print(table)
    for each in (each for key in reports for each in key.suspicions if each.flagged or explain_all):
        print(f"\n{each.key_id} on {each.model}: {_verdict(each)}" + f"\n  {each.why}" * bool(each.why))


def _verdict(suspicion: "Suspicion") -> str:
    if not suspicion.flagged:
        return f"not flagged after {suspicion.items} distinct items" if suspicion.items else "not flagged"
    if suspicion.flagged_at is None:
        return f"flagged (action: {suspicion.action})"
    when = datetime.fromtimestamp(suspicion.flagged_at, UTC)
    return f"flagged at {when:%Y-%m-%d %H:%M:%S} UTC (action: {suspicion.action})"
