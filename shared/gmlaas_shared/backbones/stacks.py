"""The backbones of node and link models."""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gmlaas_shared.backbones.adjacency import Adjacency, mean_shares
from gmlaas_shared.backbones.base import Encoder, Tap
from gmlaas_shared.backbones.serving import project
from gmlaas_shared.card import InputSchema
from gmlaas_shared.errors import BadSetting

GAT_HEADS = 8
MANY_EDGES = 20_000  # from here, sorting them pays on a CPU


class Stack(Encoder):
    """PyG convolutions with ReLU and dropout between them, giving PyG's results from the same weights.

    The graph is prepared once for all layers, and message passing is skipped when there are no edges.
    GCN and SAGE hold their weights as PyG names and draws them, but spare the 1.4 s of importing it.
    """

    def __init__(
        self, widths: list[int], schema: InputSchema, dropout: float = 0.0, *, rectify_last: bool = False
    ) -> None:
        super().__init__()
        self.schema, self.dropout, self.rectify_last = schema, dropout, rectify_last
        self.widths, self.width = widths[1:], widths[-1]
        last = len(widths) - 2
        self.convs = nn.ModuleList(self.conv(*pair, i == last) for i, pair in enumerate(pairwise(widths)))

    def forward(
        self, x: Tensor, edge_index: Tensor, batch: Tensor | None, tap: Tap, **fields: Tensor
    ) -> Tensor:
        graph = self.prepare(edge_index, x.shape[0], **fields) if edge_index.numel() else None
        last = len(self.widths) - 1
        for depth, conv in enumerate(self.convs):
            x = self.isolated(conv, x) if graph is None else self.connected(conv, x, graph)
            if self.rectify_last or depth < last:
                x = F.dropout(x.relu(), self.dropout) if self.training else x.relu()
            x = tap(depth, x)
        return x

    def conv(self, inputs: int, outputs: int, last: bool) -> Any:
        raise NotImplementedError

    def prepare(self, edge_index: Tensor, nodes: int, **fields: Tensor) -> Any:
        return edge_index

    def isolated(self, conv: Any, x: Tensor) -> Any:
        return project(x, conv.lin.weight, conv.bias)

    def connected(self, conv: Any, x: Tensor, graph: Any) -> Any:
        return conv(x, graph)


class GCN(Stack):
    """Kipf and Welling 2017: `D^-1/2 (A + I) D^-1/2 X W + b`. In `D`, a weight counts by its size."""

    edge_inputs = ("edge_weight",)

    def conv(self, inputs: int, outputs: int, last: bool) -> Any:
        return _GCNWeights(inputs, outputs)

    def prepare(self, edge_index: Tensor, nodes: int, **fields: Tensor) -> Any:
        source, target = edge_index.unbind()
        sizes = weights = (source != target).float()  # every node has one self-loop, however many are listed
        if fields:
            weights = weights * fields["edge_weight"].detach()
            sizes = weights.abs()
        loops = weights.new_ones(nodes).index_add_(0, target, sizes).reciprocal_()
        weights *= (loops.index_select(0, source) * loops.index_select(0, target)).sqrt_()
        # The lookups above have checked every id.
        return _adjacency(source, target, weights, nodes, check=False), loops.unsqueeze(1)

    def connected(self, conv: Any, x: Tensor, graph: Any) -> Any:
        (adjacency, loops), h = graph, project(x, conv.lin.weight)
        return _add_product(conv.bias.addcmul(loops, h), adjacency, h)


class GAT(Stack):
    """Velickovic et al. 2018: eight concatenated attention heads, and one in the last layer."""

    def conv(self, inputs: int, outputs: int, last: bool) -> Any:
        from torch_geometric.nn import GATConv

        heads = 1 if last else GAT_HEADS
        if outputs % heads:
            raise BadSetting(f"gat has {heads} heads, so hidden must be a multiple of {heads}, not {outputs}")
        return GATConv(inputs, outputs // heads, heads)


class SAGE(Stack):
    """GraphSAGE (Hamilton et al. 2017) with the mean aggregator: `X W_r + D^-1 A X W_l + b`."""

    edge_inputs = ("edge_weight",)

    def conv(self, inputs: int, outputs: int, last: bool) -> Any:
        return _SAGEWeights(inputs, outputs)

    def prepare(self, edge_index: Tensor, nodes: int, **fields: Tensor) -> Any:
        source, target = edge_index
        shares = mean_shares(target, nodes, fields.get("edge_weight"))
        return _adjacency(source, target, shares, nodes, check=True)

    def isolated(self, conv: Any, x: Tensor) -> Any:
        return project(x, conv.lin_r.weight, conv.lin_l.bias)

    def connected(self, conv: Any, x: Tensor, graph: Any) -> Any:
        return _add_product(self.isolated(conv, x), graph, project(x, conv.lin_l.weight))


class _GCNWeights(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.lin, self.bias = nn.Linear(inputs, outputs, bias=False), nn.Parameter(torch.empty(outputs))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.xavier_uniform_(self.lin.weight)
        nn.init.zeros_(self.bias)


class _SAGEWeights(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.lin_l, self.lin_r = nn.Linear(inputs, outputs), nn.Linear(inputs, outputs, bias=False)
        self.reset_parameters()  # a second draw, so that a seed gives PyG's weights

    def reset_parameters(self) -> None:
        self.lin_l.reset_parameters()
        self.lin_r.reset_parameters()


def _adjacency(source: Tensor, target: Tensor, weights: Tensor, nodes: int, *, check: bool) -> Any:
    """A sparse product needs no copy of the features per edge, which is most of PyG's time and memory."""
    # On a GPU, torch's own sparse product may add in another order each time.
    if len(source) >= MANY_EDGES or not source.is_cpu:
        return Adjacency(source, target, nodes, weights)
    ends = torch.stack([target, source])
    return torch.sparse_coo_tensor(ends, weights, (nodes, nodes), check_invariants=check)


def _add_product(base: Tensor, adjacency: Tensor | Adjacency, h: Tensor) -> Any:
    if isinstance(adjacency, Adjacency):
        return base + adjacency @ h
    return torch.sparse.addmm(base, adjacency, h)
