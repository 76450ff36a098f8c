"""Every command. Each imports what it needs when it runs, so `--help` is instant.

A command's options have the names of its function's parameters, so it can pass them on as `locals()`.
"""

import sys

import typer

from gmlaas.cli import attacker, keys, models, reports, serving, verify
from gmlaas_shared.errors import GmlaasError

app = typer.Typer(
    help="Measure how easily a graph neural network behind an API is copied, and what stops it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    reports.demo,
    reports.audit,
    models.train,
    serving.defend,
    serving.serve,
    attacker.attack,
    attacker.evaluate,
    verify.verify,
    reports.experiment,
):
    app.command()(command)
app.command("import")(models.import_model)
app.add_typer(keys.app, name="keys")


def run() -> None:
    try:
        app(prog_name="gmlaas")
    except (GmlaasError, OSError) as error:
        sys.exit(f"error: {error}")
    except ModuleNotFoundError as error:
        if error.name != "gmlaas_server":
            raise
        sys.exit("error: this command needs the server package, which the attacker's image leaves out")
