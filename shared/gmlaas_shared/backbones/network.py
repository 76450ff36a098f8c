"""A backbone, chosen by name, with its task's readout."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from pydantic import PositiveInt, model_validator
from torch import Tensor, nn

from gmlaas_shared.backbones.base import Encoder, Tap, untapped
from gmlaas_shared.backbones.dugnn import DUGNN
from gmlaas_shared.backbones.gic import GIC
from gmlaas_shared.backbones.gin import GIN
from gmlaas_shared.backbones.gine import GINE
from gmlaas_shared.backbones.giunet import GIUNet
from gmlaas_shared.backbones.inception import Inception
from gmlaas_shared.backbones.rgcn import RGCN
from gmlaas_shared.backbones.sage import GraphSAGE
from gmlaas_shared.backbones.stacks import GAT, GCN, SAGE, Stack
from gmlaas_shared.backbones.units import ColumnEmbedding, OutputUnits
from gmlaas_shared.card import InputSchema, Task
from gmlaas_shared.errors import BadSetting
from gmlaas_shared.outputs import HasKind, output_kind


class GraphBackbone(NamedTuple):
    """Its class, which is built from its widths, inputs first, and its size unless told otherwise."""

    encoder: type[Encoder]
    hidden: int
    layers: int


BACKBONES: dict[str, type[Stack]] = {"gcn": GCN, "gat": GAT, "sage": SAGE, "gine": GINE, "rgcn": RGCN}
GRAPH_BACKBONES = {
    "gin": GraphBackbone(GIN, hidden=32, layers=3),
    "inception": GraphBackbone(Inception, hidden=64, layers=3),
    "dugnn": GraphBackbone(DUGNN, hidden=32, layers=5),
    "sage": GraphBackbone(GraphSAGE, hidden=32, layers=3),
    "giunet": GraphBackbone(GIUNet, hidden=32, layers=2),
    "gic": GraphBackbone(GIC, hidden=32, layers=2),
    "gcn": GraphBackbone(GCN, hidden=64, layers=3),
    "gat": GraphBackbone(GAT, hidden=64, layers=3),
    "gine": GraphBackbone(GINE, hidden=64, layers=3),
    "rgcn": GraphBackbone(RGCN, hidden=64, layers=3),
}
# The fields of an `InputSchema` that describe each edge input.
DESCRIBED_BY = {
    "edge_attr": ("edge_features", "edge_categories", "edge_range"),
    "edge_weight": ("edge_weights",),
    "edge_type": ("edge_types",),
}


class Spec(HasKind, InputSchema, frozen=True):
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

    def reading(self, edge_inputs: Collection[str]) -> Self:
        """Without the edge inputs that are not among these."""
        unread = [field for name in DESCRIBED_BY if name not in edge_inputs for field in DESCRIBED_BY[name]]
        return self.model_copy(update={field: getattr(InputSchema(), field) for field in unread})


class Network(nn.Module):
    """A backbone and its task's readout, returning one row of logits per node, pair or graph.

    A pair's logits are `[0, h_u . h_v + b]`. A graph's come from a two-layer head on its pooled embeddings,
    and that head is the only place where a graph model has dropout.

    Its own `spec` names only the edge inputs that the architecture reads. Others may be given, to no effect.
    """

    shares_batches = True  # no component of a graph affects another, so requests may share a pass

    def __init__(self, spec: Spec, dropout: float = 0.0) -> None:
        super().__init__()
        encoder = _encoder_class(spec)
        self.spec = spec = spec.reading(encoder.edge_inputs)
        self.embedding = ColumnEmbedding(spec.categories, spec.hidden) if spec.categories else None
        self.units = OutputUnits(spec.classes) if spec.kind == "values" else None
        first = spec.features if self.embedding is None else spec.hidden
        last = spec.classes if spec.task == "node" else spec.hidden
        widths = [first, *[spec.hidden] * (spec.layers - 1), last]
        self.encoder: Encoder
        if issubclass(encoder, Stack):
            pooled = spec.task == "graph"
            self.encoder = encoder(widths, spec, 0.0 if pooled else dropout, rectify_last=pooled)
        else:
            self.encoder = encoder(widths)
        if spec.task == "graph":
            self.head = nn.Sequential(
                nn.Linear((1 if self.encoder.sum_only else 2) * self.encoder.width, spec.hidden),
                nn.ReLU(),
                nn.Dropout(dropout),
                nn.Linear(spec.hidden, spec.classes),
            )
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

    def standardise(self, labels: Tensor) -> None:
        """Before training a regression, take its units from these labels. Other kinds have no units."""
        if self.units is not None:
            self.units.measure(labels)

    def loss(self, logits: Tensor, target: Tensor) -> Tensor:
        """The output kind's loss. A regression's is in standard deviations, so that units cannot matter."""
        if self.units is not None:
            logits, target = logits / self.units.deviation, target / self.units.deviation
        return output_kind(self.spec).loss(logits, target)

    def forward(
        self,
        x: Tensor,
        edge_index: Tensor,
        batch: Tensor | None = None,
        pairs: Tensor | None = None,
        tap: Tap | None = None,
        targets: Tensor | None = None,
        **edge_fields: Tensor,
    ) -> Tensor:
        return self.readout(self.embed(x, edge_index, batch, tap, **edge_fields), batch, pairs, targets)

    def embed(
        self,
        x: Tensor,
        edge_index: Tensor,
        batch: Tensor | None = None,
        tap: Tap | None = None,
        **edge_fields: Tensor,
    ) -> Tensor:
        """One row per node. `tap` sees each layer that has every node, after its activation."""
        if self.spec.task == "graph":
            batch = or_one_graph(batch, x)
        if self.embedding is not None:
            x = self.embedding(x.to_dense())
        fields = fields_read(self.spec, edge_fields) if edge_index.numel() else {}
        h: Tensor = self.encoder(x, edge_index, batch, tap or untapped, **fields)
        return h

    def readout(
        self,
        h: Tensor,
        batch: Tensor | None = None,
        pairs: Tensor | None = None,
        targets: Tensor | None = None,
    ) -> Tensor:
        if self.spec.task == "link":
            pairs = required(pairs)
            score = (h.index_select(0, pairs[0]) * h.index_select(0, pairs[1])).sum(1) + self.bias
            return F.pad(score[:, None], (1, 0))
        if self.spec.task == "graph":
            h = self.head(self.encoder.pool(h, or_one_graph(batch, h)))
        elif targets is not None:
            h = h.index_select(0, targets)
        return h if self.units is None else self.units(h)


def edge_arch(task: Task, schema: InputSchema) -> str | None:
    """The architecture for edges that have features or types, which the usual ones cannot read."""
    if not (schema.edge_features or schema.edge_types):
        return None
    return "rgcn" if task != "graph" and schema.edge_inputs == ["edge_type"] else "gine"


def fields_read(schema: InputSchema, edge_fields: Mapping[str, Tensor]) -> dict[str, Tensor]:
    try:
        return {name: edge_fields[name] for name in schema.edge_inputs}
    except KeyError as missing:
        raise TypeError(f"this model needs {missing.args[0]}=") from None


def _encoder_class(spec: Spec) -> type[Encoder]:
    known = GRAPH_BACKBONES if spec.task == "graph" else BACKBONES
    if spec.arch not in known:
        graph_only = f"{spec.arch} is for the graph task, not the {spec.task} task"
        cause = graph_only if spec.arch in GRAPH_BACKBONES else f"unknown architecture {spec.arch!r}"
        raise BadSetting(f"{cause}; choose from {', '.join(known)}")
    return GRAPH_BACKBONES[spec.arch].encoder if spec.task == "graph" else BACKBONES[spec.arch]


def required(pairs: Tensor | None) -> Tensor:
    if pairs is None:
        raise TypeError("a link model needs pairs=")
    return pairs


def or_one_graph(batch: Tensor | None, rows: Tensor) -> Tensor:
    return rows.new_zeros(len(rows), dtype=torch.long) if batch is None else batch
