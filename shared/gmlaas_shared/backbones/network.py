"""A backbone, chosen by name, with its task's readout."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from pydantic import PositiveInt, model_validator
from torch import Tensor, nn

from gmlaas_shared.backbones.base import Encoder, Tap, untapped
from gmlaas_shared.backbones.dugnn import DUGNN
from gmlaas_shared.backbones.gic import GIC
from gmlaas_shared.backbones.gin import GIN
from gmlaas_shared.backbones.giunet import GIUNet
from gmlaas_shared.backbones.inception import Inception
from gmlaas_shared.backbones.sage import GraphSAGE
from gmlaas_shared.backbones.stacks import GAT, GCN, SAGE
from gmlaas_shared.card import Task
from gmlaas_shared.errors import BadSetting
from gmlaas_shared.outputs import HasKind


class GraphBackbone(NamedTuple):
    """How to build it from its widths, inputs first, and its size unless told otherwise."""

    build: Callable[[list[int]], Encoder]
    hidden: int
    layers: int


BACKBONES: dict[str, Callable[[list[int], float], Encoder]] = {"gcn": GCN, "gat": GAT, "sage": SAGE}
GRAPH_BACKBONES = {
    "gin": GraphBackbone(GIN, hidden=32, layers=3),
    "inception": GraphBackbone(Inception, hidden=64, layers=3),
    "dugnn": GraphBackbone(DUGNN, hidden=32, layers=5),
    "sage": GraphBackbone(GraphSAGE, hidden=32, layers=3),
    "giunet": GraphBackbone(GIUNet, hidden=32, layers=2),
    "gic": GraphBackbone(GIC, hidden=32, layers=2),
    "gcn": GraphBackbone(partial(GCN, dropout=0.0, rectify_last=True), hidden=64, layers=3),
    "gat": GraphBackbone(partial(GAT, dropout=0.0, rectify_last=True), hidden=64, layers=3),
}


class Spec(HasKind, frozen=True):
    """Everything needed to rebuild a network. A size that is left out, or None, is the architecture's own."""

    task: Task
    arch: str
    features: PositiveInt
    classes: int
    hidden: PositiveInt = 64
    layers: PositiveInt = 2

    @model_validator(mode="before")
    @classmethod
    def _fill_in_sizes(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        own = GRAPH_BACKBONES.get(str(given.get("arch"))) if given.get("task") == "graph" else None
        sizes = {"hidden": own.hidden, "layers": own.layers} if own else {}
        return sizes | {name: value for name, value in given.items() if value is not None}


class Network(nn.Module):
    """A backbone and its task's readout, returning one row of logits per node, pair or graph.

    A pair's logits are `[0, h_u . h_v + b]`. A graph's come from a two-layer head on its pooled embeddings,
    and that head is the only place where a graph model has dropout.
    """

    shares_batches = True  # no component of a graph affects another, so requests may share a pass

    def __init__(self, spec: Spec, dropout: float = 0.0) -> None:
        super().__init__()
        _check_arch(spec)
        self.spec = spec
        last = spec.classes if spec.task == "node" else spec.hidden
        widths = [spec.features, *[spec.hidden] * (spec.layers - 1), last]
        if spec.task == "graph":
            self.encoder = GRAPH_BACKBONES[spec.arch].build(widths)
            self.head = nn.Sequential(
                nn.Linear((1 if self.encoder.sum_only else 2) * self.encoder.width, spec.hidden),
                nn.ReLU(),
                nn.Dropout(dropout),
                nn.Linear(spec.hidden, spec.classes),
            )
        else:
            self.encoder = BACKBONES[spec.arch](widths, dropout)
        if spec.task == "link":
            self.bias = nn.Parameter(torch.zeros(1))

    @property
    def widths(self) -> list[int]:
        """Of the layers that a tap sees."""
        return list(self.encoder.widths)

    @property
    def reads_out(self) -> bool:
        """Whether `readout` can be called apart from `embed`."""
        return True

    def twin(self, dropout: float) -> "Network":
        """A copy to train further."""
        twin = Network(self.spec, dropout)
        twin.load_state_dict(self.state_dict())
        return twin

    def forward(
        self,
        x: Tensor,
        edge_index: Tensor,
        batch: Tensor | None = None,
        pairs: Tensor | None = None,
        tap: Tap | None = None,
    ) -> Tensor:
        return self.readout(self.embed(x, edge_index, batch, tap), batch, pairs)

    def embed(
        self, x: Tensor, edge_index: Tensor, batch: Tensor | None = None, tap: Tap | None = None
    ) -> Tensor:
        """One row per node. `tap` sees each layer that has every node, after its activation."""
        if self.spec.task == "graph":
            batch = or_one_graph(batch, x)
        h: Tensor = self.encoder(x, edge_index, batch, tap or untapped)
        return h

    def readout(self, h: Tensor, batch: Tensor | None = None, pairs: Tensor | None = None) -> Tensor:
        if self.spec.task == "link":
            pairs = required(pairs)
            score = (h.index_select(0, pairs[0]) * h.index_select(0, pairs[1])).sum(1) + self.bias
            return F.pad(score[:, None], (1, 0))
        if self.spec.task == "graph":
            h = self.head(self.encoder.pool(h, or_one_graph(batch, h)))
        return h


def _check_arch(spec: Spec) -> None:
    known = GRAPH_BACKBONES if spec.task == "graph" else BACKBONES
    if spec.arch not in known:
        graph_only = f"{spec.arch} is for the graph task, not the {spec.task} task"
        cause = graph_only if spec.arch in GRAPH_BACKBONES else f"unknown architecture {spec.arch!r}"
        raise BadSetting(f"{cause}; choose from {', '.join(known)}")


def required(pairs: Tensor | None) -> Tensor:
    if pairs is None:
        raise TypeError("a link model needs pairs=")
    return pairs


def or_one_graph(batch: Tensor | None, rows: Tensor) -> Tensor:
    return rows.new_zeros(len(rows), dtype=torch.long) if batch is None else batch
