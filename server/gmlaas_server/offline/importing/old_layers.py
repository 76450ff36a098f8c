"""The weights of PyG's layers, from the names and shapes of earlier releases to those of today.

Each rule was taken from the sources of PyG 1.4, 1.7, 2.0 and 2.3, and keeps what the layer computes.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

State = dict[str, Tensor]

# Old name and new. A name that ends in a dot stands for all that start so.
RENAMED = {
    "GATConv": {"att_l": "att_src", "att_r": "att_dst", "lin_l.": "lin_src.", "lin_r.": "lin_dst."},
    "GraphConv": {"lin_l.": "lin_rel.", "lin_r.": "lin_root."},
    "DenseGraphConv": {"lin_root.bias": "lin_rel.bias"},
    "ClusterGCNConv": {"bias": "lin_out.bias"},
    "EGConv": {"comb_weight.": "comb_lin."},
    "GENConv": {"t": "aggr_module.t", "p": "aggr_module.p"},
    "RGCNConv": {"basis": "weight", "att": "comp"},
    "TopKPooling": {"weight": "select.weight"},
    "AttentionalAggregation": {"gate_nn.": "gate_mlp.", "nn.": "mlp."},
}
# Matrices that moved into a `Linear`, which stores them the other way round.
TRANSPOSED = {
    **{name: {"weight": "lin.weight"} for name in ("GCNConv", "DenseGCNConv", "GATConv", "SuperGATConv")},
    **{name: {"root": "lin.weight"} for name in ("NNConv", "SplineConv")},
    "ClusterGCNConv": {"weight": "lin_out.weight", "root_weight": "lin_root.weight"},
    "EGConv": {"bases_weight": "bases_lin.weight"},
}
# Layers whose formula changed too, each with a name that only its old weights have, or only its new ones.
REWRITTEN = {
    "AttentiveFP": lambda state: "mol_conv.lin.weight" not in state and "mol_gru.weight_ih" in state,
    "PNAConv": lambda state: "aggr_module.avg_deg_log" not in state and "lin.weight" in state,
    "SAGEConv": lambda state: "weight" in state,
    "DenseSAGEConv": lambda state: "weight" in state,
    "GraphConv": lambda state: "weight" in state,
    "ARMAConv": lambda state: "ws.0" in state,
    "HypergraphConv": lambda state: "weight" in state,
    "FeaStConv": lambda state: "weight" in state,
    "GravNetConv": lambda state: "lin.weight" in state,
    "SignedConv": lambda state: "lin_pos.weight" in state,
}


def upgrade(layer: nn.Module, state: State, wanted: set[str]) -> State:
    """One layer's tensors. `wanted` are the names that it has today."""
    state = dict(state)
    for kind in _kinds(layer):
        for old, new in RENAMED.get(kind, {}).items():
            for name in [name for name in state if name == old or (old[-1] == "." and name.startswith(old))]:
                if name not in wanted:
                    state[new + name.removeprefix(old)] = state.pop(name)
        for old, new in TRANSPOSED.get(kind, {}).items():
            if old in state and old not in wanted and state[old].ndim == 2:
                state[new] = state.pop(old).T
        if kind in REARRANGED:
            REARRANGED[kind](layer, state, wanted)
    return state


def rewritten(layer: nn.Module, state: State) -> str | None:
    """The layer's class, if these upgraded tensors are still from a release that computed something else."""
    return next((kind for kind in _kinds(layer) if kind in REWRITTEN and REWRITTEN[kind](state)), None)


def _kinds(layer: nn.Module) -> list[str]:
    return [kind.__name__ for kind in type(layer).__mro__ if kind.__module__.startswith("torch_geometric.")]


def _gat(layer: nn.Module, state: State, wanted: set[str]) -> None:
    if "att" in state:
        state["att_dst"], state["att_src"] = state.pop("att").tensor_split(2, dim=-1)
    # One matrix was stored under two names, of which safetensors keeps either.
    names = [name for name in ("lin_src.weight", "lin_dst.weight") if name in state]
    if "lin.weight" in wanted and names and state[names[0]].equal(state[names[-1]]):
        state["lin.weight"], *_ = [state.pop(name) for name in names]


def _cheb(layer: nn.Module, state: State, wanted: set[str]) -> None:
    if "weight" in state and state["weight"].ndim == 3:
        state |= {f"lins.{hop}.weight": matrix.T for hop, matrix in enumerate(state.pop("weight"))}


def _tag(layer: nn.Module, state: State, wanted: set[str]) -> None:
    if "lin.weight" in state:
        blocks = state.pop("lin.weight").tensor_split(sum(name.startswith("lins.") for name in wanted), -1)
        state |= {f"lins.{hop}.weight": block for hop, block in enumerate(blocks)}
    if biases := [state.pop(name) for name in list(state) if name.endswith(".bias")]:
        state["bias"] = torch.stack(biases).sum(0)


def _sage(layer: nn.Module, state: State, wanted: set[str]) -> None:
    """Only with `concat=True` did it keep a node apart from its neighbours, as it does now."""
    if "weight" in state and len(state["weight"]) == 2 * getattr(layer.lin_l, "in_channels", 0):
        state["lin_r.weight"], state["lin_l.weight"] = state.pop("weight").T.tensor_split(2, dim=-1)
        if "bias" in state:
            state["lin_l.bias"] = state.pop("bias")


def _graph_conv(layer: nn.Module, state: State, wanted: set[str]) -> None:
    """It applied the matrix before it aggregated, which only a maximum tells apart."""
    if {"weight", "lin.weight"} <= state.keys() and str(layer.aggr) in ("add", "sum", "mean"):
        state["lin_rel.weight"], state["lin_root.weight"] = state.pop("weight").T, state.pop("lin.weight")
        if "lin.bias" in state:
            state["lin_rel.bias"] = state.pop("lin.bias")


def _crystal(layer: nn.Module, state: State, wanted: set[str]) -> None:
    """It had a batch norm even if it used none, and that one has seen no batch."""
    if "bn.weight" not in wanted and not state.get("bn.num_batches_tracked", 1):
        for name in [name for name in state if name.startswith("bn.")]:
            del state[name]


def _scored_pooling(layer: nn.Module, state: State, wanted: set[str]) -> None:
    """Scores now pass through one more weight."""
    if state:
        state.setdefault("select.weight", torch.ones(1, 1))


REARRANGED: dict[str, Callable[[nn.Module, State, set[str]], None]] = {
    "GATConv": _gat,
    "ChebConv": _cheb,
    "TAGConv": _tag,
    "SAGEConv": _sage,
    "GraphConv": _graph_conv,
    "DenseGraphConv": _graph_conv,
    "CGConv": _crystal,
    **dict.fromkeys(["SAGPooling", "ASAPooling", "PANPooling"], _scored_pooling),
}
