"""Surrogates as built-in networks: untrained, or from weights. No other module knows the names of layers."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from gmlaas_shared.backbones import Network, Spec
from gmlaas_shared.backbones.network import edge_arch
from gmlaas_shared.card import Card


def build_network(
    card: Card,
    arch: str | None = None,
    hidden: int | None = None,
    layers: int | None = None,
    *,
    embedded: bool = False,
) -> Network:
    """A network that takes and gives what the victim does. A size left out is the architecture's own.

    An `embedded` one has a linear layer on each node's features first, as one with coded columns always has.
    """
    arch = arch or edge_arch(card.task, card) or ("sage" if card.task == "graph" else "gcn")
    sizes = {"features": card.features, "classes": card.classes, "hidden": hidden, "layers": layers}
    schema = card.schema_fields()
    if embedded:
        schema["categories"] = card.categories or (0,) * card.features
    return Network(Spec(task=card.task, kind=card.kind, arch=arch, **sizes, **schema))


class LayerWeights(NamedTuple):
    """Of a GCN layer or, with one of the last two fields, a GraphSAGE or a GAT layer."""

    own: Tensor  # [outputs, inputs]
    bias: Tensor
    neighbours: Tensor | None = None  # [outputs, inputs], on their mean
    attention: Tensor | None = None  # [2, heads, outputs // heads], on an edge's source and on its target

    def after(self, projection: Tensor) -> Self:
        """The layer with `x @ projection` folded into it."""
        neighbours = None if self.neighbours is None else self.neighbours @ projection.T
        return self._replace(own=self.own @ projection.T, neighbours=neighbours)

    def times(self, gain: float) -> "LayerWeights":
        """The layer with `gain` times the outputs."""
        neighbours = None if self.neighbours is None else self.neighbours * gain
        attention = None if self.attention is None else self.attention / gain
        return LayerWeights(self.own * gain, self.bias * gain, neighbours, attention)

    def by_name(self) -> dict[str, Tensor]:
        if self.neighbours is not None:
            return {"lin_r.weight": self.own, "lin_l.weight": self.neighbours, "lin_l.bias": self.bias}
        named = {"lin.weight": self.own, "bias": self.bias}
        if self.attention is not None:
            named["att_src"], named["att_dst"] = self.attention.split(1)
        return named


def network_of(arch: str, layers: Sequence[LayerWeights], link_bias: Tensor | None = None) -> Network:
    """A node model or, with `link_bias`, a link model."""
    state = {} if link_bias is None else {"bias": link_bias}
    for depth, layer in enumerate(layers):
        state |= {f"encoder.convs.{depth}.{name}": weight for name, weight in layer.by_name().items()}
    hidden, features = layers[0].own.shape
    task, classes = ("node", len(layers[-1].bias)) if link_bias is None else ("link", 2)
    spec = Spec(task=task, arch=arch, features=features, classes=classes, hidden=hidden, layers=len(layers))
    network = Network(spec)
    network.load_state_dict(state)
    return network.eval()


def linear_gcn(weight: Tensor, bias: Tensor) -> Network:
    """A linear classifier of twice-propagated features. The ReLU drops out: relu(a) - relu(-a) is a."""
    identity = torch.eye(len(weight))
    split = LayerWeights(torch.cat([weight, -weight]), torch.zeros(2 * len(weight)))
    return network_of("gcn", [split, LayerWeights(torch.cat([identity, -identity], 1), bias)])


def layers_of(network: Network) -> list[nn.Module]:
    """The layers of a node or link model, or of a graph model's head."""
    return list(network.get_submodule("head" if network.spec.task == "graph" else "encoder.convs").children())


def sage_weights(layer: nn.Module) -> tuple[Tensor, Tensor, Tensor]:
    """The parameters themselves: on the node, the bias, and on its neighbours."""
    weights = dict(layer.named_parameters())
    return weights["lin_r.weight"], weights["lin_l.bias"], weights["lin_l.weight"]
