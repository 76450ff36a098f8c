"""`gmlaas import`."""

import ast
import csv
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import gmlaas
from gmlaas.cli.options import settings_of
from gmlaas.cli.owner import print_victim
from gmlaas_shared.card import Task
from gmlaas_shared.models.imported import Returns


def import_model(
    factory: Annotated[
        str, Argument(metavar="package.module:factory", help="A class or function, such as model:Net.")
    ],
    weights: Annotated[Path, Option(metavar="FILE", help="safetensors, or a state dict from torch.save.")],
    dataset: Annotated[str, Option(metavar="NAME|PATH", help="The data that the model was trained on.")],
    out: Annotated[Path, Option(help="The model folder to create. Its name is the model's name.")],
    task: Annotated[Task | None, Option(help="By default, the dataset's own.")] = None,
    assignments: Annotated[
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
    info = gmlaas.import_model(
        factory,
        weights=weights,
        dataset=dataset,
        out=out,
        task=task,
        arguments={name: _literal(text) for name, text in settings_of(assignments).items()},
        classes=[name.strip() for name in next(csv.reader([classes], skipinitialspace=True))],
        split=split,
        predictions=predictions,
        returns=returns,
        normalize_features=normalize_features,
        layers=layers,
    )
    print_victim(info, out)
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
