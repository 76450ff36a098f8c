"""The owner's commands."""

import ast
import csv
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import orjson
from rich import box
from rich.console import Console
from rich.table import Table
from typer import Argument, Context, Option

import gmlaas
from gmlaas import interrupts
from gmlaas.cli.options import Assignments, ListFlag, settings_of
from gmlaas_shared.card import Output, Task
from gmlaas_shared.models.imported import Returns

if TYPE_CHECKING:
    from gmlaas_shared.models.folder import ModelInfo

Device = Annotated[str, Option(help="auto, cpu or cuda.", envvar="GMLAAS_DEVICE")]
NewModel = Annotated[Path, Option(help="The model folder to create. Its name is the model's name.")]


def train(
    out: NewModel,
    dataset: Annotated[
        str, Option(metavar="NAME|PATH", help="Or a CSV, Parquet, TU or victim's folder, or an .npz file.")
    ] = "digits",
    task: Annotated[Task | None, Option(help="By default, the dataset's own.")] = None,
    arch: Annotated[
        str | None,
        Option(help="gcn (default), gat or sage. Graph: also gin (default), inception, dugnn, giunet, gic."),
    ] = None,
    hidden: Annotated[int | None, Option(min=1, help="By default, the architecture's own.")] = None,
    layers: Annotated[int | None, Option(min=1, help="By default, the architecture's own.")] = None,
    fold: Annotated[
        int | None, Option(min=0, max=9, help="Which tenth of a graph dataset is the test set. [0]")
    ] = None,
    epochs: Annotated[int, Option(min=1, help="At most; training stops once validation stalls.")] = 1000,
    seed: Annotated[int, Option(min=0, max=2**63 - 1)] = 0,
    device: Device = "auto",
) -> None:
    """Train a victim."""
    info = gmlaas.train(**locals())
    _print_victim(info, out)


def import_model(
    factory: Annotated[
        str, Argument(metavar="package.module:factory", help="A class or function, such as model:Net.")
    ],
    weights: Annotated[Path, Option(metavar="FILE", help="safetensors, or a state dict from torch.save.")],
    dataset: Annotated[str, Option(metavar="NAME|PATH", help="The data that the model was trained on.")],
    out: NewModel,
    task: Annotated[Task | None, Option(help="By default, the dataset's own.")] = None,
    arguments: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="An argument of the factory.")
    ] = None,
    classes: Annotated[
        str, Option(metavar="A,B,C", help="The dataset's label for each output column, in order.")
    ] = "",
    split: Annotated[Path | None, Option(metavar="FILE", help="Your own: a table of id and split.")] = None,
    predictions: Annotated[
        Path | None, Option(metavar="FILE", help="Saved labels or scores, which the model must reproduce.")
    ] = None,
    returns: Annotated[Returns | None, Option(help="What its scores are. [detected]")] = None,
    normalize_features: Annotated[
        bool, Option("--normalize-features", help="It was trained with PyG's NormalizeFeatures.")
    ] = False,
    layers: Annotated[
        int | None, Option(min=1, help="Hops in an honest client's neighbourhood. [the model's, at most 3]")
    ] = None,
) -> None:
    """Make a victim of a model that was trained elsewhere."""
    options = dict(locals())
    options["arguments"] = {name: _literal(text) for name, text in settings_of(arguments).items()}
    options["classes"] = [name.strip() for name in next(csv.reader([classes], skipinitialspace=True))]
    info = gmlaas.import_model(**options)
    _print_victim(info, out)
    assert info.imported is not None
    print(f"It returns {info.imported.returns}. Code copied: {', '.join(info.imported.code) or 'none'}.")
    if checked := info.notes.get("predictions_checked"):
        print(f"It reproduces all {checked:,} predictions in {predictions}.")
    if split is None:
        print("That is the dataset's own split. If the model was trained on another, give it with --split.")


def _literal(text: str) -> Any:
    """A Python literal, true or false, or else the text itself."""
    try:
        return ast.literal_eval({"true": "True", "false": "False", "null": "None"}.get(text, text))
    except (ValueError, SyntaxError):
        return text


def _print_victim(info: "ModelInfo", out: Path) -> None:
    notes = info.notes
    print(f"{notes['dataset']}: {notes['data']}")
    print(
        f"{info.spec.arch} on {notes['dataset']}: test accuracy {notes['accuracy']:.1%} "
        f"(majority class {notes['majority_rate']:.1%}), saved to {out}"
    )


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
    budget: Annotated[str | None, Option(metavar="N|off", help="Queries per key in all. [off]")] = None,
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
