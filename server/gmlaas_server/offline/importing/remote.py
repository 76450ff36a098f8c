"""`gmlaas import URL`: from a model on an Open Inference Protocol server, and its data, to a model folder."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gmlaas_server.offline.importing.command import owners_data
from gmlaas_server.offline.importing.order import BestOrder
from gmlaas_server.offline.training import accuracies
from gmlaas_shared.backbones import Spec
from gmlaas_shared.card import Task
from gmlaas_shared.datasets import Dataset
from gmlaas_shared.errors import BadData, BadModel, BadSetting, Refusal, ServerError, Unauthorized
from gmlaas_shared.graphs.tensors import inputs_of
from gmlaas_shared.models.folder import ModelInfo, claim_model_folder, model_name, write_model
from gmlaas_shared.models.remote import WITNESS_ROWS, RemoteNetwork, are_alike, infer, keys_of
from gmlaas_shared.outputs import output_kind
from gmlaas_shared.protocol.connection import Connection
from gmlaas_shared.protocol.headers import find_headers
from gmlaas_shared.protocol.inputs import match_inputs
from gmlaas_shared.protocol.interface import Interface, locate, read_metadata, reply_room, takes_binary
from gmlaas_shared.protocol.outputs import Outputs, Reading, Scores, find_reading
from gmlaas_shared.protocol.upstream import VARIABLES, Upstream, parts_of, variable_of
from gmlaas_shared.query import Floats, Query
from gmlaas_shared.storage.folders import new_folder

OTHER_OUTPUTS = 4096  # numbers in a row, such as embeddings, for which the first replies have room
WITNESS_NODES = 8  # around each of its rows
NEAR_TIES = 0.01  # the share of labels that may differ from the best score, by rounding

log = logging.getLogger(__name__)


@torch.no_grad()
def import_deployment(
    url: str,
    *,
    dataset: str | Path,
    out: Path | str,
    model: str | None = None,
    task: Task | None = None,
    classes: Sequence[str | int] = (),
    split: Path | str | None = None,
    returns: Scores | None = None,
    layers: int | None = None,
    headers: Sequence[str] | None = None,
    inputs: Mapping[str, str] | None = None,
    output: str | None = None,
    max_nodes: int | None = None,
) -> ModelInfo:
    """Save the model at `url` as a victim in `out`, with its answers for every row of `dataset`.

    `model` is its name, or NAME/versions/N. `headers` are lines such as `x-api-key: ...`, of which only
    `Host` is stored. `inputs` and `output` name its tensors. With `max_nodes`, a larger graph is sent as
    neighbourhoods, which give its true answers only if `layers` is at least the model's depth.
    """
    (url, model), out = locate(url, model), Path(out)
    if model is None:
        raise BadSetting("give --model, the name of the model on that server")
    variable = variable_of(model_name(out))
    given = find_headers(VARIABLES + variable, headers or ())
    with claim_model_folder(out), closing(Connection(url, None, _report_wait, given)) as connection:
        binary, data = takes_binary(connection), owners_data(dataset, task, classes, split)
        listed = read_metadata(connection, model, required=False).inputs or []
        matched = match_inputs(listed, inputs or {}, data.graph.arrays())
        interface = Interface(model=model, binary=binary, inputs=matched)
        spec = _spec(interface, data, layers)
        graph = (data := data.for_model(spec)).graph.query()
        _require_fit(interface, data, graph)
        witness = _witness(data, graph)
        try:
            # A small request first, so that a wrong name or header is found out at once.
            _ask(connection, interface, witness, spec, max_nodes)
        except ServerError as error:
            hint = f"; a server that needs credentials takes them from --header or {VARIABLES + variable}"
            denied = isinstance(error.__context__, Unauthorized) or "answered 403" in str(error)
            raise ServerError(f"{error}{hint * denied}") from None
        try:
            outputs = _ask(connection, interface, graph, spec, max_nodes)
        except ServerError as error:
            raise ServerError(
                f"{error}. It answered a small request, but not all of {data.name}; "
                "if that is too large for it, give --max-nodes"
            ) from None
        try:
            reading, logits = _read(outputs, graph.rows, spec, output, returns)
        except Refusal as error:
            raise BadModel(
                str(connection.fault(f"on the {data.task} task of {data.name}: {error}"))
            ) from None
        upstream = Upstream(
            url=url.rstrip("/"),
            host=given.get("host"),
            credentials=tuple(sorted(given.keys() - {"host"})),
            variable=variable,
            interface=interface,
            reading=reading,
            max_nodes=max_nodes,
        )
        stored = {"logits": torch.from_numpy(logits), "keys": torch.tensor(list(keys_of(graph)))}
        network = RemoteNetwork(spec, upstream, stored, {})
        network.connection = connection  # whose headers need not be in the environment yet
        notes = {"dataset": data.name, "data": data.summary(), **accuracies(network, data)}
        for doubt in (*_doubts(network, data, notes, ordered=bool(classes)), *_weaknesses(network, graph)):
            log.warning("warning: %s", doubt)
        parts = {"data": data.tensors(), "witness": _witnessed(network, witness)}
        with new_folder(out) as folder:
            return write_model(folder, network, notes, parts, data.names())


def _report_wait(why: str) -> None:
    log.warning("%s", why)


def _spec(interface: Interface, data: Dataset, layers: int | None) -> Spec:
    if ("pairs" in interface.inputs) != (data.task == "link"):
        cause = (
            "takes no pairs: give --input pairs=NAME"
            if data.task == "link"
            else "takes pairs: give --task link"
        )
        raise BadSetting(f"{interface.model} {cause}")
    spec = Spec(
        task=data.task,
        kind=data.kind,
        arch=interface.model,
        features=data.x.shape[1],
        classes=data.classes,
        layers=layers or (3 if data.task == "graph" else 2),
        **data.schema.schema_fields(),
    )
    return spec.reading(interface.inputs)


def _require_fit(interface: Interface, data: Dataset, graph: Query) -> None:
    arrays = graph.arrays()
    for field, taker in interface.inputs.items():
        if field.startswith("edge") and field not in arrays:
            raise BadData(
                f"{interface.model} takes {taker.name}, but the edges of {data.name} have no {field}"
            )
        if field not in ("x", "edge_attr"):
            continue
        if taker.width not in (None, width := arrays[field].shape[1]):
            raise BadData(
                f"{taker.name} takes {taker.width} features, but {data.name} has {width} in {field}"
            )
        if "INT" in taker.datatype and (arrays[field] % 1).any():
            raise BadData(f"{taker.name} takes whole numbers, but {field} of {data.name} has fractions")


def _witness(data: Dataset, graph: Query) -> Query:
    """A small query of real items, by which a change of the server's model is noticed later."""
    rows = data.test[: WITNESS_ROWS // WITNESS_NODES].numpy()
    if data.task == "graph":
        return graph.take(rows)
    return Query.join([graph.neighbourhood(row, 2, WITNESS_NODES) for row in rows])


def _ask(
    connection: Connection, interface: Interface, query: Query, spec: Spec, max_nodes: int | None
) -> Outputs:
    """Every output for the query's rows. One that has another number of rows is kept as it first came."""
    pieces: dict[str, list[Any]] = {}
    others: dict[str, Any] = {}
    for part, wanted in parts_of(query, interface, max_nodes, spec.layers):
        room = reply_room(part.node_count + part.rows, spec.classes + OTHER_OUTPUTS)
        for name, table in infer(connection, interface, part.completed(spec), room, None, False).items():
            if len(table) == part.rows:
                pieces.setdefault(name, []).append(table[wanted])
            else:
                others.setdefault(name, table)
    regular = {
        name: tables for name, tables in pieces.items() if len({each.shape[1] for each in tables}) == 1
    }
    return {name: np.concatenate(tables) for name, tables in regular.items()} | others


def _read(
    outputs: Outputs, rows: int, spec: Spec, named: str | None, returns: Scores | None
) -> tuple[Reading, Floats]:
    reading, kind = find_reading(outputs, rows, spec, named, returns), output_kind(spec)
    table = outputs[reading.output]
    if (
        reading.returns == "probs"
        and (spec.kind == "labels" or table.shape[1] == 1)
        and not (table % 1).any()
    ):
        reading = Reading(output=reading.output, returns="labels")
    logits = reading.logits(outputs, rows, spec)
    if reading.labels is not None:
        own = Reading(output=reading.labels, returns="labels").logits(outputs, rows, spec)
        differing = kind.changed(kind.answer(own, "labels"), kind.answer(logits, "labels"))
        if differing > NEAR_TIES * rows * (table.dtype == np.float16):
            raise BadModel(
                f"in {differing:,} rows, {reading.labels} is not the best class of {reading.output}. Give "
                f"--output {reading.labels} to serve labels, or --output {reading.output} for the scores"
            )
    return reading.model_copy(update={"labels": None}), logits


def _doubts(
    network: RemoteNetwork, data: Dataset, notes: Mapping[str, Any], *, ordered: bool
) -> Iterator[str]:
    if data.kind == "classes":
        order = BestOrder(network.logits[data.labelled], data.y[data.labelled], data)
        if order.is_plainly_right and not ordered:
            raise BadModel(
                f"the model's classes are not in the order of {data.name}'s: it is right far more often with "
                f"{order.option}. Give that, or the order that you know to be right"
            )
        if order.is_far_better:
            yield f"the model is right far more often with {order.option}"
    if notes["accuracy"] <= notes["majority_rate"]:
        yield "the model does no better than a constant answer; is this the data that it was trained on?"


def _weaknesses(network: RemoteNetwork, graph: Query) -> Iterator[str]:
    try:
        network.ask(graph.neighbourhood(0, 0, max_nodes=2, max_edges=0), patient=False)
    except ServerError as error:
        yield f"a graph without edges will get a 502, which stops most attacks: {error}"


def _witnessed(network: RemoteNetwork, witness: Query) -> dict[str, torch.Tensor] | None:
    if not are_alike(logits := network.ask(witness), network.ask(witness)):
        log.warning(
            "warning: the server gives different answers to the same request, so a retry may get another "
            "answer, and a change of its model will not be noticed"
        )
        return None
    return inputs_of(witness) | {"logits": torch.from_numpy(logits)}
