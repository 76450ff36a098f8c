"""R-GCN."""

from typing import Any

from torch import Tensor, nn

from gmlaas_shared.backbones.stacks import Stack


class RGCNLayer(nn.Module):
    def __init__(self, inputs: int, outputs: int, types: int) -> None:
        super().__init__()
        self.own = nn.Linear(inputs, outputs)
        self.by_type = nn.Linear(inputs, types * outputs, bias=False)

    def forward(self, x: Tensor, edges: tuple[Tensor, Tensor, Tensor]) -> Any:
        senders, target, shares = edges
        own = self.own(x)
        offered = self.by_type(x).reshape(-1, own.shape[1])  # a row for each node and type
        return own.index_add(0, target, offered.index_select(0, senders) * shares[:, None])


class RGCN(Stack):
    """R-GCN (Schlichtkrull et al. 2018, arXiv 1703.06103): `h'_i = W h_i + b + sum_r mean_j W_r h_j`,
    where each mean is over the edges of type `r` into node `i`. The `W_r` share no basis.
    """

    edge_inputs = ("edge_type",)

    def conv(self, inputs: int, outputs: int, last: bool) -> Any:
        return RGCNLayer(inputs, outputs, self.schema.edge_types or 1)

    def prepare(self, edge_index: Tensor, nodes: int, **fields: Tensor) -> Any:
        senders, receivers = edge_index * (self.schema.edge_types or 1) + fields.get("edge_type", 0)
        return senders, edge_index[1], 1 / receivers.bincount()[receivers]

    def isolated(self, conv: Any, x: Tensor) -> Any:
        return conv.own(x)
