"""From a factory, weights and data to a checked model folder."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import chdir, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gmlaas_server.offline.importing import outputs, probes, refusals
from gmlaas_server.offline.importing.calling import with_call
from gmlaas_server.offline.importing.codes import with_known_codes
from gmlaas_server.offline.importing.order import BestOrder
from gmlaas_server.offline.importing.sources import Sources, locate_factory
from gmlaas_server.offline.importing.weights import load_weights, read_saved
from gmlaas_server.offline.training import accuracies, as_read_by
from gmlaas_shared.backbones import Spec
from gmlaas_shared.card import Task
from gmlaas_shared.datasets import Dataset, load_dataset
from gmlaas_shared.datasets.owner_tables import with_class_order, with_split
from gmlaas_shared.errors import BadModel, BadSetting, GmlaasError
from gmlaas_shared.models.folder import ModelInfo, claim_model_folder, load_model, write_model
from gmlaas_shared.models.imported import Returns
from gmlaas_shared.models.imported.code import Code
from gmlaas_shared.models.imported.network import ImportedNetwork, ModelFailure
from gmlaas_shared.models.imported.recipe import Recipe, build, load_factory
from gmlaas_shared.storage.folders import new_folder

MAX_HOPS = 3  # a deeper neighbourhood is most of a graph, which no client would send
USEFUL_AUC = 0.6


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
    inputs: Mapping[str, str] | None = None,
    output: int | str | None = None,
    transforms: Sequence[str] = (),
) -> ModelInfo:
    """Save `factory(**arguments)` with these weights, its code and its data, as a victim in `out`.

    `factory` is `package.module:name` or `file.py:name`. `classes` has the dataset's label for each output
    column, and is needed where the dataset's own order is plainly wrong. If the model disagrees with the file
    `predictions`, nothing is saved. `layers` is how many hops of a neighbourhood an honest client sends.
    `inputs` has the model's name for a field, or "" to withhold it. `output` is the place of the scores in a
    returned tuple or dict. `transforms` are PyG's, such as `ToDense(150)`, and are applied to each request.
    """
    with claim_model_folder(Path(out)):
        factory, folder = locate_factory(factory)
        recipe, sources = Recipe(factory=factory, arguments=_as_stored(arguments or {})), Sources(folder)
        refusals.refuse_by_signature(load_factory(recipe, sources), factory)
        saved, data = read_saved(Path(weights)), owners_data(dataset, task, classes, split)
        spec = Spec(
            task=data.task,
            kind=data.kind,
            arch=factory,
            features=data.x.shape[1],
            classes=data.classes,
            layers=layers,
            **data.schema.schema_fields(),
        )

        def fresh(spec: Spec, recipe: Recipe, code: Code) -> ImportedNetwork:
            load_weights(module := build(recipe, code), saved, Path(weights))
            return ImportedNetwork(spec, recipe, code, module).eval()

        network = fresh(spec, recipe, sources).changed(floor=_floor(data) if normalize_features else None)
        with refusals.explained_by_layers(network.module, factory):
            network = with_known_codes(with_call(network, data, inputs or {}, output, transforms), data)
            data = as_read_by(network.spec, data)
            scores = _scores(network, data)
            probes.require_stateless(
                lambda: fresh(network.spec, network.recipe, Code(folder, sources.files)), data
            )
        widths, hops = probes.measure_layers(network, data)
        network = network.changed(
            network.spec.model_copy(update={"layers": layers or min(hops, MAX_HOPS) or spec.layers}),
            returns=outputs.settle_kind(scores, returns, data),
            widths=widths,
            keeps_apart=probes.keeps_apart(network, data),
            packages=sources.packages(),
        )

        notes: dict[str, Any] = {"dataset": data.name, "data": data.summary(), **accuracies(network, data)}
        if predictions is not None:
            notes["predictions_checked"] = _check(network, Path(predictions), data)
        doubts = list(_doubts(network, data, notes, ordered=bool(classes)))
        for doubt in (*probes.weaknesses(network, data), *doubts):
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


def _floor(data: Dataset) -> float:
    return float(data.x.min())


def _scores(network: ImportedNetwork, data: Dataset) -> Tensor:
    try:
        return network.scores(**data.select(torch.cat([data.val, data.test])).graph.arrays(), tap=None)
    except ModelFailure as failure:
        raise BadModel(
            f"the model fails on {data.name} ({data.summary()}): {failure}. It is called as "
            f"{network.call.text(network.recipe.pairs == 'decode')}; --input, --transform or a subclass "
            "can change that"
        ) from failure


def _check(network: ImportedNetwork, file: Path, data: Dataset) -> int:
    saved, floor = outputs.read_saved_predictions(file, data), network.recipe.floor
    if (fault := outputs.disagreement(logits := saved.batch.logits(network), saved, data)) is None:
        return len(saved.batch.labels)
    others = {
        f"{'with' if floor is None else 'without'} --normalize-features": network.changed(
            floor=_floor(data) if floor is None else None
        )
    }
    for field in (taken := network.spec.edge_inputs):
        without = network.spec.reading([name for name in taken if name != field])
        others[f"without {field}, which --input {field}= withholds"] = network.changed(without)
    hint = "Are the weights, the features, the edges and the class order those that it was run with?"
    if data.kind == "classes" and (order := BestOrder(logits, saved.batch.labels, data)).is_far_better:
        hint = f"Far more agree with {order.option}."
    for change, other in others.items():
        with suppress(ModelFailure):
            if outputs.disagreement(saved.batch.logits(other), saved, data) is None:
                hint = f"They agree {change}."
    raise BadModel(f"the model disagrees with {file} on {fault}. {hint}")


def _doubts(
    network: ImportedNetwork, data: Dataset, notes: Mapping[str, Any], *, ordered: bool
) -> Iterator[str]:
    labelled = data.select(torch.cat([data.train, data.val, data.test]))
    logits = labelled.logits(network)
    order = BestOrder(logits, labelled.labels, data) if data.kind == "classes" else None
    if order and order.is_plainly_right and not ordered:
        raise BadModel(
            f"the model's classes are not in the order of {data.name}'s: it is right far more often with "
            f"{order.option}. Give that, or the order that you know to be right"
        )
    if order and order.is_far_better:
        yield f"the model is right far more often with {order.option}"
    elif data.kind == "values" and (units := outputs.other_units(logits, labelled.labels, data)):
        yield f"{units}. If it was trained on scaled targets, name a subclass that scales its answers back"
    # With rare outcomes, a good model may be no more accurate than a constant.
    elif notes["accuracy"] <= notes["majority_rate"] and notes["metrics"].get("AUC", 0) < USEFUL_AUC:
        constant = "the majority class" if data.kind == "classes" else "a constant answer"
        yield f"the model does no better than {constant}; is this the data that it was trained on?"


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
