"""The commands that defend and serve a model."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

import gmlaas
from gmlaas import interrupts
from gmlaas.cli.options import Assignments, Device, ListFlag, settings_of
from gmlaas_shared.card import Output


def defend(
    model: Annotated[Path, Argument(metavar="MODEL_DIR")],
    defense: Annotated[
        str, Option(help="A defense that learns, such as guard or reprogram, or package.module:Class.")
    ],
    pool: Annotated[
        str | None, Option(metavar="NAME|PATH", help="Graphs from another distribution. [generated]")
    ] = None,
    settings: Assignments = None,
    seed: Annotated[
        int | None, Option(min=0, max=2**63 - 1, help="Whoever knows it can repeat the fit. [a private one]")
    ] = None,
    device: Device = "auto",
    replace: Annotated[bool, Option("--replace", help="Fit it again if it is already there.")] = False,
    list_methods: ListFlag = False,
) -> None:
    """Fit a defense into a victim's folder, beside its untouched weights."""
    options = dict(locals())
    if options.pop("list_methods"):
        from gmlaas.cli.catalogue import show_defenses

        show_defenses(defense)
        return
    options["settings"] = settings_of(settings)
    gmlaas.defend(**options)
    from gmlaas_server.defense_parts.storage import fit_description

    if description := fit_description(model, defense):
        print(description)
    command = shlex.join(["gmlaas", "serve", "--model", str(model), "--defense", defense])
    print(f"Fitted {defense}. Turn it on with: {command}")


def serve(
    context: Context,
    model: Annotated[list[Path] | None, Option(help="A model folder. Repeat it to serve several.")] = None,
    dataset: Annotated[str | None, Option(help="With no --model, train on this once. [digits]")] = None,
    host: Annotated[str | None, Option(help="[127.0.0.1]")] = None,
    port: Annotated[int | None, Option(help="0 picks a free one. [8000]")] = None,
    workers: Annotated[int | None, Option(help="Processes; more than one needs --redis. [1]")] = None,
    redis: Annotated[
        str | None,
        Option(
            metavar="URL", help="Keep keys and counts here. Without it, they are kept in the state folder."
        ),
    ] = None,
    device: Annotated[str | None, Option(help="auto, cpu or cuda. [auto]")] = None,
    output: Annotated[Output | None, Option(help="What answers hold. [labels]")] = None,
    node_ids: Annotated[
        bool | None, Option("--node-ids/--no-node-ids", help="Answer ids and pairs on the hosted graph. [on]")
    ] = None,
    rate: Annotated[
        str | None, Option(help="Queries per key: N/s, N/min, N/h, N/day or off. [1000/s]")
    ] = None,
    burst: Annotated[
        int | None, Option(help="Queries an idle key may send at once. [15 s of the rate]")
    ] = None,
    budget: Annotated[str | None, Option(metavar="N|N/month|off", help="Queries per key. [off]")] = None,
    total_rate: Annotated[
        str | None, Option(help="Queries of all keys together, shared fairly. [off]")
    ] = None,
    request_log: Annotated[
        Path | None,
        Option(metavar="DIR", help="Keep a sample of clients' requests here, for audit --traffic."),
    ] = None,
    share_across_keys: Annotated[
        bool | None,
        Option(
            "--share-across-keys",
            help="Let requests of different keys share a pass of an imported model. "
            "Faster, but only probes say that it keeps them apart.",
        ),
    ] = None,
    flip_after: Annotated[
        str | None, Option(metavar="N|off", help="Flip labels past this many queries.")
    ] = None,
    flip_prob: Annotated[float | None, Option(help="The share of labels flipped. [0.5]")] = None,
    defense: Annotated[
        list[str] | None, Option(help="Such as guard, reprogram or decoy. Repeatable.")
    ] = None,
    key_file: Annotated[
        Path | None, Option(help="Holds the first client key. [.gmlaas/client-PORT.key]")
    ] = None,
    admin_key_file: Annotated[Path | None, Option(help="Holds the admin key. [.gmlaas/admin.key]")] = None,
    config: Annotated[Path | None, Option(help="A TOML file of settings.", envvar="GMLAAS_CONFIG")] = None,
) -> None:
    """Serve models behind keys, limits and defenses.

    Flags beat GMLAAS_* variables, which beat the TOML file.
    """
    from gmlaas_server.settings import load_settings

    flags = {
        name: value for name, value in context.params.items() if name != "config" and value not in ((), [])
    }
    if config is None or Path(config).is_file():  # a pipe can be read only once
        load_settings(config, **flags)  # a bad setting is reported before torch loads
    run_server = gmlaas.serve  # this loads torch
    interrupts.restore_defaults()  # the server finishes its open requests first
    run_server(config, **flags)
