"""The built-in networks. Victims and surrogates are both a `Network`."""

from gmlaas_shared.backbones.base import Tap
from gmlaas_shared.backbones.network import BACKBONES, GRAPH_BACKBONES, Network, Spec, edge_arch
from gmlaas_shared.backbones.stacks import GAT_HEADS

__all__ = ["BACKBONES", "GAT_HEADS", "GRAPH_BACKBONES", "Network", "Spec", "Tap", "edge_arch"]
