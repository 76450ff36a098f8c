"""`gmlaas keys`."""

from pathlib import Path
from typing import Annotated

import orjson
from rich import box
from rich.console import Console
from rich.table import Table
from typer import Argument, Option, Typer

import gmlaas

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
    """Show each key's use."""
    with gmlaas.Keys(url, admin_key_file=admin_key_file) as keys:
        usages = keys.list()
    if json:
        print(orjson.dumps([usage.model_dump() for usage in usages]).decode())
        return
    table = Table("id", "name", "queries", "budget", "rate", "throttled", "state", box=box.SIMPLE_HEAD)
    table.columns[0].no_wrap = True
    for key in usages:
        limits = "off" if key.budget is None else str(key.budget), f"{key.rate:g}/s" if key.rate else "off"
        state = "revoked" if key.revoked else "active"
        table.add_row(key.id, key.name, str(key.queries), *limits, str(key.throttled), state)
    Console(markup=False, emoji=False).print(table)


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
