"""A network and its data: checked queries in, logits out."""

import logging
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from gmlaas_shared.backbones import Network, Tap
from gmlaas_shared.datasets import Dataset, stored_dataset
from gmlaas_shared.errors import BadSetting, Invalid
from gmlaas_shared.graphs.tensors import inputs_of, query_of
from gmlaas_shared.models.folder import load_model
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


def pick_device(name: str) -> torch.device:
    """`auto` is the GPU where there is one. A named device that is missing is an error, never a fallback."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise BadSetting(f"cannot use device {name!r}: {str(error).splitlines()[0]}") from None


def load_predictor(folder: Path, device: str) -> Predictor:
    target = pick_device(device)
    return Predictor(load_model(folder).to(target), stored_dataset(folder).to(target))


def _refusal(failure: ModelFailure) -> Invalid:
    """The cause would tell a client about the architecture, so only the log has it."""
    logging.getLogger(__name__).warning("warning: %s", failure)
    return Invalid(
        "the model cannot answer this request; it may need more nodes or edges, or smaller features"
    )
