"""From a factory, weights and data to a checked model folder."""

import inspect
import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import chdir
from pathlib import Path
from typing import Any

import torch
from torch import nn

from gmlaas_server.offline.importing import outputs, probes
from gmlaas_server.offline.importing.order import BestOrder
from gmlaas_server.offline.importing.sources import Sources, locate_factory
from gmlaas_server.offline.importing.weights import load_weights, read_saved
from gmlaas_server.offline.training import accuracies
from gmlaas_shared.backbones import Spec
from gmlaas_shared.card import Task
from gmlaas_shared.datasets import Dataset, load_dataset
from gmlaas_shared.datasets.owner_tables import with_class_order, with_split
from gmlaas_shared.errors import BadModel, BadSetting, GmlaasError
from gmlaas_shared.models.folder import ModelInfo, claim_model_folder, load_model, write_model
from gmlaas_shared.models.imported import Returns
from gmlaas_shared.models.imported.code import Code
from gmlaas_shared.models.imported.network import ImportedNetwork, ModelFailure
from gmlaas_shared.models.imported.recipe import Recipe, build
from gmlaas_shared.storage.folders import new_folder

MAX_HOPS = 3  # a deeper neighbourhood is most of a graph, which no client would send


@torch.no_grad()
def import_model(
    factory: str,
    *,
    weights: Path | str,
    dataset: str | Path,
    out: Path | str,
    task: Task | None = None,
    arguments: Mapping[str, Any] | None = None,
    classes: Sequence[str | int] = (),
    split: Path | str | None = None,
    predictions: Path | str | None = None,
    returns: Returns | None = None,
    normalize_features: bool = False,
    layers: int | None = None,
) -> ModelInfo:
    """Save `factory(**arguments)` with these weights, its code and its data, as a victim in `out`.

    `factory` is `package.module:name` or `file.py:name`. `classes` has the dataset's label for each output
    column, and is needed where the dataset's own order is plainly wrong. If the model disagrees with the file
    `predictions`, nothing is saved. `layers` is how many hops of a neighbourhood an honest client sends.
    """
    with claim_model_folder(Path(out)):
        factory, folder = locate_factory(factory)
        saved, data = read_saved(Path(weights)), owners_data(dataset, task, classes, split)
        floor = float(data.x.min()) if normalize_features else None
        recipe = Recipe(
            factory=factory, arguments=_as_stored(arguments or {}), returns=returns or "logits", floor=floor
        )
        spec = Spec(
            task=data.task,
            kind=data.kind,
            arch=factory,
            features=data.x.shape[1],
            classes=data.classes,
            layers=layers,
        )

        def fresh(code: Code) -> ImportedNetwork:
            load_weights(module := build(recipe, code), saved, Path(weights))
            return ImportedNetwork(spec, recipe, code, module).eval()

        network = fresh(sources := Sources(folder))
        recipe = network.recipe = recipe.model_copy(
            update={"pairs": _pairs_argument(network.module, data.task)}
        )
        try:
            scores = network.scores(**data.select(torch.cat([data.val, data.test])).graph.arrays(), tap=None)
        except ModelFailure as failure:
            extra = {"node": "", "link": ", pairs=pairs", "graph": ", batch=batch"}[data.task]
            hint = f". It is called as model(x, edge_index{extra}); a subclass can adapt another forward"
            cause = f"{failure}{hint * isinstance(failure.__cause__, TypeError)}"
            raise BadModel(f"the model fails on {data.name} ({data.summary()}): {cause}") from failure
        # Then ids need no pass over the graph.
        if data.task == "link" and probes.decodes_alike(network, data):
            recipe = network.recipe = recipe.model_copy(update={"pairs": "decode"})
        probes.require_stateless(lambda: fresh(Code(folder, sources.files)), data)
        widths, hops = probes.measure_layers(network, data)
        found = {"returns": outputs.settle_kind(scores, returns, data), "widths": widths}
        network.recipe = recipe.model_copy(update=found | {"packages": sources.packages()})
        network.spec = spec.model_copy(update={"layers": layers or min(hops, MAX_HOPS) or spec.layers})

        notes: dict[str, Any] = {"dataset": data.name, "data": data.summary(), **accuracies(network, data)}
        if predictions is not None:
            notes["predictions_checked"] = _check(network, Path(predictions), data)
        labelled = data.select(torch.cat([data.train, data.val, data.test]))
        order = BestOrder(labelled.logits(network), labelled.labels, data)
        if order.is_plainly_right and not classes:
            raise BadModel(
                f"the model's classes are not in the order of {data.name}'s: it is right far more often with "
                f"{order.option}. Give that, or the order that you know to be right"
            )
        for doubt in (*probes.weaknesses(network, data), *_doubts(order, notes)):
            logging.getLogger(__name__).warning("warning: %s", doubt)
        sources.require_complete()
        return _save(Path(out), network, notes, data)


def owners_data(
    source: str | Path, task: Task | None, classes: Sequence[str | int], split: Path | str | None
) -> Dataset:
    data = load_dataset(source, task)
    if classes:
        if data.task == "link":
            raise BadSetting("--classes is not for link models: their second class is always the link")
        # The data is renumbered, not the model, whose labels then equal those of the owner's own deployment.
        data = with_class_order(data, [str(name) for name in classes])
    if split is not None:
        data = with_split(data, Path(split))
    data.require_splits()
    return data


def _as_stored(arguments: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return dict(json.loads(json.dumps(dict(arguments), allow_nan=False)))
    except (TypeError, ValueError) as error:
        raise BadSetting(f"a factory's arguments are stored as JSON: {error}") from None


def _pairs_argument(module: nn.Module, task: Task) -> str | None:
    if task != "link":
        return None
    for name in ("pairs", "edge_label_index"):
        if name in inspect.signature(module.forward).parameters:
            return name
    if hasattr(module, "encode") and hasattr(module, "decode"):
        return "decode"
    raise BadModel(
        "a link model needs forward(x, edge_index, pairs), or encode(x, edge_index) and decode(z, pairs)"
    )


def _check(network: ImportedNetwork, file: Path, data: Dataset) -> int:
    saved, recipe = outputs.read_saved_predictions(file, data), network.recipe
    if (fault := outputs.disagreement(logits := saved.batch.logits(network), saved, data)) is None:
        return len(saved.batch.labels)
    network.recipe = recipe.model_copy(
        update={"floor": float(data.x.min()) if recipe.floor is None else None}
    )
    if outputs.disagreement(saved.batch.logits(network), saved, data) is None:
        hint = f"They agree {'with' if recipe.floor is None else 'without'} --normalize-features."
    elif (order := BestOrder(logits, saved.batch.labels, data)).is_far_better:
        hint = f"Far more agree with {order.option}."
    else:
        hint = "Are the weights, the features, the edges and the class order those that it was run with?"
    raise BadModel(f"the model disagrees with {file} on {fault}. {hint}")


def _doubts(order: BestOrder, notes: Mapping[str, Any]) -> Iterator[str]:
    if order.is_far_better:
        yield f"the model is right far more often with {order.option}"
    elif notes["accuracy"] <= notes["majority_rate"]:
        yield "the model does no better than the majority class; is this the data that it was trained on?"


def _save(out: Path, network: ImportedNetwork, notes: Mapping[str, Any], data: Dataset) -> ModelInfo:
    witness = probes.sample(data)
    parts = {"data": data.tensors(), "witness": witness | {"logits": network(**witness)}}
    with new_folder(out) as folder:
        info = write_model(folder, network, notes, parts, data.names())
        try:
            with chdir(folder):
                load_model(folder)
        except GmlaasError as error:
            raise BadModel(
                f"the model does not work away from its files: {error.__cause__ or error}. Only Python "
                "files are copied, so give any settings that it reads with --set"
            ) from error
    return info
