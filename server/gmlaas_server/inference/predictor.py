"""A network and its data: checked queries in, logits out."""

import logging
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from gmlaas_server.inference.devices import CPU, first_line, make_repeatable, pick_device
from gmlaas_shared.backbones import Network, Spec, Tap
from gmlaas_shared.backbones.network import fields_read
from gmlaas_shared.datasets import Dataset, stored_dataset
from gmlaas_shared.errors import BadModel, Invalid
from gmlaas_shared.graphs.tensors import Graph, inputs_of, query_of
from gmlaas_shared.models.folder import load_model, read_info, read_tensors
from gmlaas_shared.models.imported.network import ModelFailure
from gmlaas_shared.query import Floats, Query


class Predictor:
    def __init__(self, network: Network, data: Dataset) -> None:
        self.network, self.data = network.eval(), data
        self.device = data.x.device

    def open(self, secret: bytes) -> None:
        """Get ready to serve. `secret` is for a subclass whose answers are random."""
        self.secret = secret
        if self.data.task != "graph" and self.network.reads_out:
            _ = self.hosted

    def logits(self, query: Query) -> Floats:
        if query.nodes is not None:
            logits: Floats = self._hosted_array.take(query.nodes, 0)
            return logits
        with torch.inference_mode():
            inputs = inputs_of(query.completed(self.network.spec), self.device)
            try:
                if query.x is not None:
                    scores = self.network.forward(**inputs, tap=self.tap(query, inputs))
                elif self.network.reads_out:
                    scores = self.network.readout(self.hosted, pairs=inputs["pairs"])
                else:  # the whole graph again, for each request
                    scores = self.network(**self._graph, pairs=inputs["pairs"], tap=self._hosted_tap)
            except ModelFailure as failure:
                raise _refusal(failure) from None
            return scores.cpu().numpy()

    def embed(self, query: Query, inputs: dict[str, Tensor]) -> Tensor:
        tap = self.tap(query, inputs)
        try:
            fields = {name: inputs[name] for name in query.edge_fields()}
            return self.network.embed(inputs["x"], inputs["edge_index"], inputs.get("batch"), tap, **fields)
        except ModelFailure as failure:
            raise _refusal(failure) from None

    def tap(self, query: Query, inputs: dict[str, Tensor]) -> Tap | None:
        """What to do to this query's layers."""
        return None

    @cached_property
    def hosted(self) -> Tensor:
        """Ids on the hosted graph are answered from this one pass."""
        with torch.inference_mode():
            return self.network.embed(**self._graph, tap=self._hosted_tap)

    @cached_property
    def _hosted_array(self) -> Floats:
        with torch.inference_mode():
            return self.network.readout(self.hosted).cpu().numpy()

    @cached_property
    def _hosted_tap(self) -> Tap | None:
        return self.tap(query_of(**self._graph), self._graph)

    @property
    def _graph(self) -> dict[str, Tensor]:
        return replace(self.data.graph, pairs=None).arrays()


def load_predictor(folder: Path, device: str) -> Predictor:
    """On a device where it has been seen to work. `auto` leaves one that fails on the GPU on the CPU."""
    target, network, data = pick_device(device), load_model(folder), stored_dataset(folder)
    if target == CPU:
        return Predictor(network, data)
    try:
        return _moved(network, data, target, _probe(folder, network.spec))
    except (RuntimeError, BadModel) as error:
        cause = f"{folder} does not work on {target}: {first_line(error)}"
    if device != "auto":
        raise BadModel(f"{cause}. Give --device cpu, or have the model make its tensors on x.device")
    logging.getLogger(__name__).warning("note: using the CPU, as %s", cause)
    return Predictor(load_model(folder), data)


def _probe(folder: Path, spec: Spec) -> Graph:
    """An input that the model is known to answer."""
    if read_info(folder).imported is not None:
        witness = read_tensors(folder, "witness")
        return Graph(**{name: tensor for name, tensor in witness.items() if name != "logits"})
    edges = torch.tensor([[0, 1], [1, 0]])
    fields = {
        "edge_attr": torch.zeros(2, spec.edge_features),
        "edge_weight": torch.ones(2),
        "edge_type": edges.new_zeros(2),
    }
    pairs = edges if spec.task == "link" else None
    return Graph(torch.eye(2, spec.features), edges, pairs=pairs, **fields_read(spec, fields))


def _moved(network: Network, data: Dataset, device: torch.device, probe: Graph) -> Predictor:
    make_repeatable(device)
    with torch.no_grad():
        expected = probe.logits(network)
    moved = Predictor(network.to(device), data.to(device))
    with torch.no_grad():
        if not torch.allclose(probe.to(device).logits(network).cpu(), expected, rtol=0.02, atol=0.02):
            raise BadModel("its answers there are not those on the CPU")
    return moved


def _refusal(failure: ModelFailure) -> Invalid:
    """The cause would tell a client about the architecture, so only the log has it."""
    logging.getLogger(__name__).warning("warning: %s", failure)
    return Invalid(
        "the model cannot answer this request; it may need more nodes or edges, or smaller features"
    )
