"""The commands that make a model folder."""

import ast
import csv
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import gmlaas
from gmlaas.cli import deployments
from gmlaas.cli.options import Device, settings_of
from gmlaas_shared.card import Task
from gmlaas_shared.models.imported import Returns

if TYPE_CHECKING:
    from gmlaas_shared.backbones import Spec
    from gmlaas_shared.models.folder import ModelInfo
    from gmlaas_shared.models.imported.recipe import Recipe

NewModel = Annotated[Path, Option(help="The model folder to create. Its name is the model's name.")]


def train(
    out: NewModel,
    dataset: Annotated[
        str, Option(metavar="NAME|PATH", help="Or a CSV, Parquet, TU or victim's folder, or an .npz file.")
    ] = "digits",
    task: Annotated[Task | None, Option(help="By default, the dataset's own.")] = None,
    arch: Annotated[
        str | None,
        Option(
            help="gcn (default), gat, sage, gine (default with edge features) or rgcn (with edge types). "
            "Graph: also gin (default), inception, dugnn, giunet, gic."
        ),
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
        str, Argument(metavar="package.module:factory|URL", help="A class, such as model:Net, or a server.")
    ],
    dataset: Annotated[str, Option(metavar="NAME|PATH", help="The data that the model was trained on.")],
    out: NewModel,
    weights: Annotated[
        Path | None,
        Option(metavar="FILE", help="safetensors, or a state dict from torch.save. Not for a URL."),
    ] = None,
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
    transforms: Annotated[
        list[str] | None,
        Option("--transform", metavar="NAME", help="One of PyG's that it needs, such as 'ToDense(150)'."),
    ] = None,
    layers: Annotated[
        int | None, Option(min=1, help="Hops in an honest client's neighbourhood. [the model's, at most 3]")
    ] = None,
    model: deployments.ModelName = None,
    headers: deployments.Headers = None,
    inputs: deployments.Inputs = None,
    output: deployments.OutputName = None,
    max_nodes: deployments.MaxNodes = None,
) -> None:
    """Make a victim of a model that was trained elsewhere."""
    options = dict(locals())
    options["arguments"] = {name: _literal(text) for name, text in settings_of(arguments).items()}
    options["classes"] = [name.strip() for name in next(csv.reader([classes], skipinitialspace=True))]
    options["transforms"] = transforms or []
    if "://" in factory:
        info = gmlaas.import_deployment(factory, **deployments.options_for_url(options))
    else:
        info = gmlaas.import_model(**deployments.options_for_module(options))
    _print_victim(info, out)
    if info.upstream is not None:
        print(deployments.summary(info.upstream, info.spec.layers))
    if info.imported is not None:
        _print_recipe(info.imported, info.spec)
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


def _print_recipe(recipe: "Recipe", spec: "Spec") -> None:
    returns = "values" if spec.kind == "values" else recipe.returns
    print(f"It returns {returns}. Code copied: {', '.join(recipe.code) or 'none'}.")
    if recipe.call is not None:
        needed = f" Clients send {' and '.join(spec.edge_inputs)} with their edges." * bool(spec.edge_inputs)
        print(f"It is called as {recipe.call.text(recipe.pairs == 'decode')}.{needed}")


def _print_victim(info: "ModelInfo", out: Path) -> None:
    notes = info.notes
    print(f"{notes['dataset']}: {notes['data']}")
    if info.spec.kind == "values":
        score = f"R² {notes['accuracy']:.3f}"
    else:
        score = f"accuracy {notes['accuracy']:.1%} (majority class {notes['majority_rate']:.1%})"
    print(f"{info.spec.arch} on {notes['dataset']}: test {score}, saved to {out}")
    if metrics := notes.get("metrics"):
        print(f"Test {', '.join(f'{name} {value:.4g}' for name, value in metrics.items())}.")
