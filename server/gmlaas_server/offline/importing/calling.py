"""Finding out how a model is called: the names from its signature, and the rest by trying it."""

import inspect
import logging
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import product, takewhile
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.nn import GAE, GCN2Conv, GCNConv

from gmlaas_server.offline.importing import outputs, probes, refusals
from gmlaas_shared.datasets import Dataset
from gmlaas_shared.errors import BadModel, BadSetting
from gmlaas_shared.graphs.base import EDGE_FIELDS
from gmlaas_shared.graphs.tensors import Graph
from gmlaas_shared.models.imported.call import Call, Form, transform
from gmlaas_shared.models.imported.network import ImportedNetwork, ModelFailure, parts_of
from gmlaas_shared.models.imported.recipe import as_logits

# What PyG itself calls these, in its layers and examples.
PYG_NAMES = {"edge_label_index": "pairs", "batch_size": "num_graphs"}
EDGE_NAME = re.compile(r"edge|weight|attr|^(e|e?w|ea)$")
NOTHING = "None"  # the source of an argument for which the data has nothing

log = logging.getLogger(__name__)


def with_call(
    network: ImportedNetwork,
    data: Dataset,
    names: Mapping[str, str],
    output: int | str | None,
    transforms: Sequence[str],
) -> ImportedNetwork:
    """With the call that suits the module, and with only the edge inputs that change its answers."""
    if unknown := names.keys() - {*data.graph.arrays()}:
        raise BadSetting(
            f"--input names {min(unknown)}, but {data.name} has {', '.join(data.graph.arrays())}"
        )
    given = [field for field in data.graph.edge_fields() if names.get(field) != "" and data.graph.edge_count]
    network = network.changed(network.spec.reading(given))
    data = data.for_model(network.spec)
    call = Call(transforms=tuple(transforms), output=int(str(output)) if str(output).isdigit() else output)
    sources = {name: field for field, name in names.items() if name}

    first, *others = _methods(network.module, data, sources)
    network = _settled(network, first, call, sources, data)
    for method in others:  # with `encode` and `decode`, ids need no pass over the graph
        with suppress(BadModel):
            in_halves = _settled(network, method, call, sources, data)
            network = in_halves if probes.answer_alike(in_halves, network, data) else network
    with_all = network
    for field in given:
        without = network.changed(network.spec.reading(set(network.spec.edge_inputs) - {field}))
        if _is_answer(network, data) and probes.answer_alike(without, network, data):
            network = without
    for field in sorted({*given} - {*network.spec.edge_inputs} - names.keys()):
        _refuse_if_read_under_another_name(field, with_all, call, sources, data)
    for doubt in _doubts(network, data):
        log.warning("warning: %s", doubt)
    return network


def _refuse_if_read_under_another_name(
    field: str, network: ImportedNetwork, call: Call, sources: Mapping[str, str], data: Dataset
) -> None:
    """A layer that gets None for its weights still answers, so only the owner knows which call is right."""
    if field == "edge_type" or (field == "edge_attr" and network.spec.edge_categories):
        return  # codes are no weights
    method, used = "encode" if network.recipe.pairs == "decode" else "forward", network.call
    if "data" in (*used.positional, *used.keywords.values()):
        free = [name for name in ("edge_attr", "edge_weight") if name not in network.spec.edge_inputs]
    else:
        parameters = list(_parameters(network.module, method).values())[len(used.positional) :]
        free = [each.name for each in parameters if each.default is None and EDGE_NAME.search(each.name)]
    for name in (name for name in free if name not in (*used.keywords, *sources)):
        trial = _settled(network, method, call, {**sources, name: field}, data)
        if _is_answer(trial, data) and not probes.answer_alike(trial, network, data):
            raise BadModel(
                f"{network.recipe.factory} answers differently if its {name} is the {field} of {data.name}. "
                f"If it was trained so, give --input {field}={name}, and if not, --input {field}="
            )


def _methods(module: nn.Module, data: Dataset, sources: Mapping[str, str]) -> list[str]:
    """Those that take the graph."""
    if data.task != "link":
        return ["forward"]
    taken = {(PYG_NAMES | dict(sources)).get(name, name) for name in _parameters(module, "forward")}
    halves = ["encode"] if hasattr(module, "encode") and hasattr(module, "decode") else []
    if "pairs" in taken or (not halves and len(refusals.required_parameters(module.forward)) == 1):
        return ["forward", *halves]
    if not halves:
        raise BadModel(
            "a link model needs forward(x, edge_index, pairs), or encode(x, edge_index) and "
            "decode(z, pairs). If it has another name for the pairs, give --input pairs=NAME"
        )
    return halves


def _parameters(module: nn.Module, method: str) -> Mapping[str, inspect.Parameter]:
    if isinstance(module, GAE) and method == "encode" and type(module).encode.__module__ == GAE.__module__:
        module, method = module.encoder, "forward"  # to which it passes on whatever it gets
    return inspect.signature(getattr(module, method)).parameters


def _settled(
    network: ImportedNetwork, method: str, call: Call, sources: Mapping[str, str], data: Dataset
) -> ImportedNetwork:
    """With the first forms of the fields in which it answers, or else that get past its dtypes."""
    inputs, parameters = probes.sample(data), _parameters(network.module, method)
    offered = _offered(call, inputs, method)
    call = _bound(call, parameters, offered, sources, network.recipe.factory)
    if data.task == "link":
        keyword = "edge_label_index" if "edge_label_index" in parameters else "pairs"
        network = network.changed(pairs="decode" if method == "encode" else keyword)

    def called(**changes: Any) -> ImportedNetwork:
        new = call.model_copy(update=changes)
        return network.changed(call=None if new == network.recipe.usual_call(data.task) else new)

    failed = []
    for forms in _forms(data.graph):
        try:
            place = _place(called(forms=forms).returned(**inputs, tap=None), call, Graph(**inputs).rows, data)
        except ModelFailure as failure:
            if not re.search("dtype|scalar type", str(failure)):
                failed.append(called(forms=forms))
        else:
            if _is_answer(trial := called(forms=forms, output=place), data):
                return trial
            failed.append(trial)
    return failed[0] if failed else called()


def _offered(call: Call, inputs: probes.Inputs, method: str) -> set[str]:
    """The sources that have a value."""
    for text in call.transforms:
        transform(text)
    try:
        values = call.values(inputs)
    except Exception as error:
        raise BadSetting(f"--transform fails on small graphs: {type(error).__name__}: {error}") from None
    offered = {name for name, value in values.items() if value is not None}
    return offered - {"pairs"} if method == "encode" else offered


def _bound(
    call: Call,
    parameters: Mapping[str, inspect.Parameter],
    offered: Collection[str],
    sources: Mapping[str, str],
    factory: str,
) -> Call:
    """With a source for each parameter that needs one, and for each other that the data can fill."""
    named = [each for each in parameters.values() if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    needed = [each.name for each in named if each.default is each.empty]
    bound = {each.name: (PYG_NAMES | dict(sources)).get(each.name, each.name) for each in named}
    known = {*offered, *EDGE_FIELDS, "batch", "ptr", "num_graphs"}
    bound = {name: own for name, own in bound.items() if own in (known if name in needed else offered)}
    if not bound and not needed and len(named) < len(parameters):  # forward(*args, **kwargs)
        return call.model_copy(
            update={"keywords": {name: name for name in ("batch", "pairs") if name in offered}}
        )
    is_alone = len(needed) == 1 and bound.get(needed[0], "batch") == "batch"
    if is_alone and (len(named) == 1 or re.search("data|batch|graph|^g$", needed[0])):
        bound = {needed[0]: "data"}
        call = call.model_copy(update={"attributes": dict(sources)})
    elif unused := sources.keys() - bound.keys():
        raise BadSetting(f"--input names {min(unused)}, but {factory} takes {', '.join(parameters)}")
    # Under any other names, these come first and second.
    for parameter, field in zip(named, ("x", "edge_index"), strict=False):
        takes_tensor = parameter.default is None or parameter.name in needed
        if takes_tensor and parameter.name not in known and not {field, "data"} & {*bound.values()}:
            bound.setdefault(parameter.name, field)
    # Files may call an edge's one number a weight where the model calls it a feature, or the reverse.
    spare = [field for field in EDGE_FIELDS if field in offered and field not in bound.values()]
    for name in needed:
        if bound.get(name) in EDGE_FIELDS and bound[name] not in offered:
            bound[name] = spare.pop() if len(spare) == 1 else NOTHING

    _require_complete(bound, needed, offered, factory)
    leading = [each.name for each in named[:2] if each.kind != each.KEYWORD_ONLY]
    positional = list(takewhile(bound.__contains__, leading))
    keywords = {name: own for name, own in bound.items() if name not in positional}
    return call.model_copy(update={"positional": tuple(map(bound.get, positional)), "keywords": keywords})


def _require_complete(
    bound: Mapping[str, str], needed: list[str], offered: Collection[str], factory: str
) -> None:
    if lacking := [name for name in needed if name not in bound]:
        raise BadModel(
            f"{factory} takes {lacking[0]}, but gmlaas has {', '.join(sorted(offered))}. "
            f"If it is one of those, give --input FIELD={lacking[0]}. "
            "Otherwise compute it with --transform, or in a subclass"
        )
    if not bound:
        raise BadModel(
            f"{factory} takes no arguments, so it answers only on the graph that it holds; "
            "name a subclass with forward(x, edge_index)"
        )
    if not {"x", "data"} & {*bound.values()}:
        raise BadModel(f"{factory} takes no x: it {refusals.BY_NODE_ID}")


def _forms(graph: Graph) -> Iterator[dict[str, Form]]:
    """Each way to pass the fields that loses nothing, starting with the way that gmlaas holds them."""
    choices = []
    for name, field in {"x": graph.x, **graph.edge_fields()}.items():
        own = Form(whole=not field.is_floating_point(), flat=field.ndim == 1)
        types = (False, True) if (field % 1 == 0).all() else (False,)
        shapes = (False, True) if field.numel() == len(field) else (False,)
        forms = [Form(whole=whole, flat=flat) for flat in shapes for whole in types]
        choices.append([{}, *({name: form} for form in forms if form != own)])
    for chosen in product(*choices):
        yield {name: form for each in chosen for name, form in each.items()}


def _place(returned: Any, call: Call, rows: int, data: Dataset) -> int | str | None:
    """Of the scores, among whatever else the model returns."""
    parts = parts_of(returned)
    if call.output is not None:
        if call.output not in parts:
            has = f"its parts are {', '.join(map(str, parts))}" if parts else "it has no parts"
            raise BadSetting(
                f"--output is {call.output}, but the model returns a {type(returned).__name__}; {has}"
            )
        return call.output
    by_row = {
        place: part.reshape(rows, -1)
        for place, part in parts.items()
        if isinstance(part, Tensor) and part.is_floating_point() and part.shape[:1] == (rows,)
    }
    fitting = {place: part for place, part in by_row.items() if outputs.fits(part.shape[1], data)}
    if len(fitting) > 1 and not (data.kind == "classes" and _mean_the_same(list(fitting.values()))):
        raise BadModel(
            f"parts {' and '.join(map(str, fitting))} of what the model returns could each be its scores; "
            "say which with --output"
        )
    return next(iter(fitting or by_row), None)


def _mean_the_same(scores: list[Tensor]) -> bool:
    """As logits and their softmax do."""
    first, *others = (as_logits(each, outputs.kind_of(each) or "logits").softmax(1) for each in scores)
    return all(torch.allclose(first, other, atol=1e-5) for other in others)


def _is_answer(network: ImportedNetwork, data: Dataset) -> bool:
    return isinstance(probes.outcome(network, probes.sample(data)), Tensor)


def _doubts(network: ImportedNetwork, data: Dataset) -> Iterator[str]:
    call = network.call
    if NOTHING in (*call.positional, *call.keywords.values()):
        yield (
            f"the edges of {data.name} lack an input of the model, which is called as "
            f"{call.text(network.recipe.pairs == 'decode')}"
        )
    layers = [layer for layer in network.modules() if isinstance(layer, GCNConv | GCN2Conv)]
    if not (call.transforms or network.spec.edge_weights or all(layer.normalize for layer in layers)):
        yield (
            "the model has GCN layers with normalize=False. If its graph was normalised beforehand, give "
            "--transform GCNNorm and, for an adj_t, --transform ToSparseTensor"
        )
