"""`gmlaas keys`."""

import sys
from collections import Counter
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import orjson
from rich import box
from rich.console import Console
from rich.table import Table
from typer import Argument, BadParameter, Option, Typer

import gmlaas

if TYPE_CHECKING:
    from gmlaas_shared.protocol.keyreport import KeyReport
    from gmlaas_shared.protocol.suspicion import Suspicion

app = Typer(help="Manage a running server's API keys.", no_args_is_help=True)

DEFAULT_URL = "http://127.0.0.1:8000"
Url = Annotated[str, Option(envvar="GMLAAS_URL")]
AdminKeyFile = Annotated[Path | None, Option(help="Else GMLAAS_ADMIN_KEY, else .gmlaas/admin.key.")]
Which = Annotated[str, Argument(metavar="ID|NAME")]
Budget = Annotated[
    str | None, Option(metavar="N|N/month|off|default", help="Queries. default: the server's.")
]
Rate = Annotated[str | None, Option(help="Such as 100/s, 1000/day, off or default.")]
Burst = Annotated[str | None, Option(metavar="N|default", help="Queries that it may send at once when idle.")]
Expires = Annotated[str | None, Option(help="Such as 30d, 12h, 2030-01-31 (at its start, in UTC) or never.")]
Models = Annotated[list[str] | None, Option("--model", help="Limit it to this model. Repeatable.")]
Trusted = Annotated[
    bool | None, Option("--trusted/--no-trusted", help="No defense judges it or alters its answers.")
]


def _given(**options: Any) -> dict[str, Any]:
    given = {name: value for name, value in options.items() if value is not None}
    return given | {limit: None for limit in ("budget", "rate", "burst") if given.get(limit) == "default"}


@app.command()
def create(
    name: str = "client",
    budget: Budget = None,
    rate: Rate = None,
    burst: Burst = None,
    expires: Expires = None,
    models: Models = None,
    trusted: Trusted = None,
    url: Url = DEFAULT_URL,
    admin_key_file: AdminKeyFile = None,
) -> None:
    """Print a new key. It cannot be shown again. Limits left out follow the server's."""
    given = _given(budget=budget, rate=rate, burst=burst, expires=expires, models=models, trusted=trusted)
    with gmlaas.Keys(url, admin_key_file=admin_key_file) as keys:
        print(keys.create(name, **given))


@app.command()
def update(
    which: Which,
    name: str | None = None,
    budget: Budget = None,
    rate: Rate = None,
    burst: Burst = None,
    expires: Expires = None,
    models: Models = None,
    all_models: Annotated[bool, Option("--all-models", help="Undo --model.")] = False,
    trusted: Trusted = None,
    url: Url = DEFAULT_URL,
    admin_key_file: AdminKeyFile = None,
) -> None:
    """Change a key's name or limits. Its secret and its counts stay."""
    given = _given(
        name=name, budget=budget, rate=rate, burst=burst, expires=expires, models=models, trusted=trusted
    )
    if all_models:
        if models:
            raise BadParameter("give either --model or --all-models")
        given["models"] = None
    if not given:
        raise BadParameter("nothing to change: give an option such as --budget")
    with gmlaas.Keys(url, admin_key_file=admin_key_file) as keys:
        _print_one(keys.update(which, **given))


@app.command()
def rotate(which: Which, url: Url = DEFAULT_URL, admin_key_file: AdminKeyFile = None) -> None:
    """Print a new secret for a key, and end its old one. Its id, limits, usage and evidence stay."""
    with gmlaas.Keys(url, admin_key_file=admin_key_file) as keys:
        print(keys.rotate(which))


@app.command("list")
def list_keys(
    search: Annotated[str | None, Option(help="Part of a name or an id.")] = None,
    status: Annotated[str | None, Option(help="active, spent, flagged, expired or revoked.")] = None,
    json: Annotated[bool, Option("--json")] = False,
    url: Url = DEFAULT_URL,
    admin_key_file: AdminKeyFile = None,
) -> None:
    """Show each key's use, how many of its answers were altered, and why any was flagged."""
    with gmlaas.Keys(url, admin_key_file=admin_key_file) as keys:
        reports = keys.list(search=search, status=status)
    if json:
        print(orjson.dumps([key.model_dump() for key in reports]).decode())
    else:
        _print(reports, explain_all=False)


@app.command()
def show(which: Which, url: Url = DEFAULT_URL, admin_key_file: AdminKeyFile = None) -> None:
    """Show a key's limits and use, and the evidence against it."""
    with gmlaas.Keys(url, admin_key_file=admin_key_file) as keys:
        _print_one(keys.show(which))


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


@app.command()
def erase(which: Which, url: Url = DEFAULT_URL, admin_key_file: AdminKeyFile = None) -> None:
    """Delete the items that tiebreak or dawn kept of a key. They can then no longer trace a copy."""
    with gmlaas.Keys(url, admin_key_file=admin_key_file) as keys:
        print(f"erased the kept items of {keys.erase(which).id}")


def _print(reports: "list[KeyReport]", *, explain_all: bool) -> None:
    columns = "id", "name", "queries", "altered", "budget", "rate", "throttled", "suspicion", "state"
    table = Table(*columns, box=box.SIMPLE_HEAD, padding=0, show_edge=False)
    for column in table.columns:
        column.no_wrap, column.overflow = column.header != "name", "fold"
    for key in reports:
        limits = key.limits.budget, key.limits.rate
        level = f"{int(100 * key.suspicions[0].level)}%" if key.suspicions else "-"
        level = "trusted" if key.trusted else level
        counts = str(key.queries), str(key.altered)
        table.add_row(key.id, key.name, *counts, *limits, str(key.throttled), level, key.status)
    # In a pipe, each key takes one line, so that it can be searched for.
    Console(markup=False, emoji=False, width=None if sys.stdout.isatty() else 1000).print(table)
    for each in (each for key in reports for each in key.suspicions if each.flagged or explain_all):
        print(f"\n{each.key_id} on {each.model}: {_verdict(each)}" + f"\n  {each.why}" * bool(each.why))


def _print_one(key: "KeyReport") -> None:
    _print([key], explain_all=True)
    refused = sum((Counter(hour.refused) for hour in key.hours), Counter[str]())
    lines = {
        "remaining": "no limit" if key.remaining is None else key.remaining,
        "renews": key.renews and _utc(key.renews),
        "burst": key.burst,
        "expires": _utc(key.expires) if key.expires else "never",
        "models": ", ".join(key.models or ["all"]),
        "last used": key.last_used and _utc(key.last_used),
        "last 24 h": f"{key.recent} queries, {key.refused} requests refused",
        "refused as": ", ".join(f"{reason} {count}" for reason, count in refused.most_common()) or None,
        "by month": ", ".join(f"{month}: {queries}" for month, queries in key.months.items()) or None,
    }
    print("", *(f"{name:<11} {value}" for name, value in lines.items() if value is not None), sep="\n")


def _utc(time: float) -> str:
    return f"{datetime.fromtimestamp(time, UTC):%Y-%m-%d %H:%M:%S} UTC"


def _verdict(suspicion: "Suspicion") -> str:
    if not suspicion.flagged:
        return f"not flagged after {suspicion.items} distinct items" if suspicion.items else "not flagged"
    if suspicion.flagged_at is None:
        return f"flagged (action: {suspicion.action})"
    return f"flagged at {_utc(suspicion.flagged_at)} (action: {suspicion.action})"
