"""Checkpoints from older PyG releases, from Lightning and from wrapped modules."""

import argparse
import collections
import functools
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import torch_geometric.nn as pyg
from torch import nn

from gmlaas import GmlaasError
from gmlaas_server.offline.importing.weights import load_weights, read_saved

X = torch.randn(6, 4, generator=torch.Generator().manual_seed(0))
EDGES = torch.tensor([[0, 1, 2, 3, 4, 5, 0], [1, 2, 3, 4, 5, 0, 3]])
INCOMING = torch.zeros(6, 6).index_put_((EDGES[1], EDGES[0]), torch.ones(7))


@pytest.fixture
def load(tmp_path):
    def load(model, saved, **options):
        torch.save(saved, file := tmp_path / "weights.pt", **options)
        load_weights(model, read_saved(file), file)
        return model

    return load


@pytest.fixture
def old(load):
    """A layer with random weights of these old names and shapes, and those weights."""

    def old(layer, **shapes):
        state = {name.replace("__", "."): torch.randn(shape) for name, shape in shapes.items()}
        load(nn.ModuleDict({"conv": layer}), {f"conv.{name}": t for name, t in state.items()})
        return layer, *state.values()

    return old


def close(first, second):
    torch.testing.assert_close(first, second, atol=1e-4, rtol=1e-4)


def test_old_weights_give_what_the_old_formulas_gave(old):
    layer, w, b = old(pyg.GCNConv(4, 4, normalize=False), weight=(4, 4), bias=4)
    close(layer(X, EDGES), INCOMING @ X @ w + b)
    layer, w, own, b = old(pyg.GraphConv(4, 4), weight=(4, 4), lin__weight=(4, 4), lin__bias=4)
    close(layer(X, EDGES), INCOMING @ X @ w + X @ own.T + b)
    layer, w, b, own = old(pyg.GraphConv(4, 4), lin_l__weight=(4, 4), lin_l__bias=4, lin_r__weight=(4, 4))
    close(layer(X, EDGES), INCOMING @ X @ w.T + X @ own.T + b)
    layer, w, b = old(pyg.SAGEConv(4, 4), weight=(8, 4), bias=4)
    close(layer(X, EDGES), torch.cat([X, INCOMING @ X / INCOMING.sum(1, True)], 1) @ w + b)
    layer, w, b = old(pyg.TAGConv(4, 4, K=1, normalize=False), lin__weight=(4, 8), lin__bias=4)
    close(layer(X, EDGES), torch.cat([X, INCOMING @ X], 1) @ w.T + b)
    layer, w, b = old(pyg.ChebConv(4, 4, K=1), weight=(1, 4, 4), bias=4)
    close(layer(X, EDGES), X @ w[0] + b)
    layer, w = old(pyg.TopKPooling(4, ratio=2), weight=(1, 4))
    close(layer(X, EDGES)[-1], (X @ w[0] / w.norm()).tanh().topk(2).values)


def test_attention_from_each_release(old, load):
    layer, w, att, b = old(pyg.GATConv(4, 4), weight=(4, 4), att=(1, 1, 8), bias=4)
    h, (to_target, to_source) = X @ w, att.view(2, 4)
    scores = nn.functional.leaky_relu((h @ to_target)[:, None] + h @ to_source, 0.2)
    close(layer(X, EDGES), scores.masked_fill(INCOMING + torch.eye(6) == 0, -torch.inf).softmax(1) @ h + b)
    for source, target in (("l", "r"), ("src", "dst")):
        state = {f"att_{source}": layer.att_src, f"att_{target}": layer.att_dst, "bias": b}
        state |= {f"lin_{end}.weight": w.T for end in (source, target)}
        close(load(pyg.GATConv(4, 4), state)(X, EDGES), layer(X, EDGES))
    with pytest.raises(GmlaasError, match=r"has no lin_src\.weight"):
        load(pyg.GATConv(4, 4), state | {"lin_dst.weight": w})


def test_pooling_from_before_it_had_a_weight_of_its_own(load):
    state = pyg.SAGPooling(4).state_dict()
    del state["select.weight"]
    layer = load(pyg.SAGPooling(4, ratio=2), state)
    close(layer(X, EDGES)[-1], layer.gnn(X, EDGES).tanh().flatten().topk(2).values)


def test_a_layer_whose_formula_changed_is_named(old):
    with pytest.raises(GmlaasError, match="older PyG release, whose SAGEConv computed something else"):
        old(pyg.SAGEConv(4, 4), weight=(4, 4), bias=4)


def network():
    return nn.ModuleDict({"encoder": pyg.GCNConv(4, 4), "norm": pyg.BatchNorm(4), "head": nn.Linear(4, 2)})


def prefixed(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


class AttributeDict(dict):
    pass


SETTINGS = AttributeDict(
    flags=argparse.Namespace(out=Path("runs")),
    history=collections.defaultdict(list, loss=[np.float32(1)]),
    recent=collections.deque([1, 2]),
    optimizer=functools.partial(torch.optim.Adam, lr=0.1),
    random=np.random.RandomState(0).get_state(),
    names=np.array(["a", None]),
    span=range(3),
)
SAVED = {
    "loss beside the model": lambda s: {"state_dict": prefixed("net.", s) | {"ce.weight": torch.ones(2)}},
    "loss inside it": lambda s: s | {"criterion.pos_weight": torch.ones(2)},
    "loss inside it, by its initials": lambda s: s | {"ce.weight": torch.ones(2)},
    "settings": lambda s: {"state_dict": s, "hyper_parameters": SETTINGS},
    "compiled part": lambda s: {name.replace("encoder.", "encoder._orig_mod."): t for name, t in s.items()},
    "parallel part": lambda s: {name.replace("head.", "head.module."): t for name, t in s.items()},
    "all wrappers": lambda s: prefixed("model._orig_mod.module.", s),
    "plain batch norm": lambda s: {name.replace("module.", ""): t for name, t in s.items()},
    "in a list": lambda s: [s, {"state": {}}, 3],
    "a part named twice": lambda s: prefixed("model.", s) | {"last.weight": s["head.weight"]},
    "part by part": lambda s: {
        part: {name.partition(".")[2]: t for name, t in s.items() if name.startswith(part)}
        for part in ("encoder", "norm", "head")
    },
}


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("saved", SAVED)
def test_the_models_weights_are_found_in_a_checkpoint(load, saved, zipped):
    state = network().state_dict()
    loaded = load(network(), SAVED[saved](state), _use_new_zipfile_serialization=zipped)
    torch.testing.assert_close(loaded.state_dict(), state)


@pytest.mark.parametrize("name", ["decoder.weight", "target_mean"])
def test_what_may_change_the_answers_is_never_left_out(load, name):
    extra = {name: torch.ones(2, 2) if "weight" in name else torch.ones(1)}
    with pytest.raises(GmlaasError, match=f"has {name} beside the model's weights"):
        load(network(), prefixed("model.", network().state_dict()) | extra)


def test_a_scalar_from_numpy_1_is_no_obstacle(tmp_path):
    file = tmp_path / "weights.pt"
    torch.save({"best": np.float64(0.9), "w": torch.ones(1)}, file, _use_new_zipfile_serialization=False)
    file.write_bytes(file.read_bytes().replace(b"numpy._core", b"numpy.core"))
    assert read_saved(file)["w"] == 1


def test_a_function_that_a_file_names_is_never_called(load, tmp_path):
    class Trap:
        def __reduce__(self):
            return exec, (f"open({str(tmp_path / 'ran')!r}, 'w')",)

    load(network(), {"model": network().state_dict(), "trap": Trap()})
    assert not (tmp_path / "ran").exists()


def test_other_files_are_refused_as_what_they_are(tmp_path):
    with zipfile.ZipFile(tmp_path / "script.pt", "w") as archive:
        for name, content in {"version": "3", "data.pkl": "", "constants.pkl": ""}.items():
            archive.writestr(f"script/{name}", content)
    (tmp_path / "pointer.pt").write_text("version https://git-lfs.github.com/spec/v1\n")
    (tmp_path / "plain.pkl").write_bytes(pickle.dumps({"a": 1}))
    for name, cause in {"script.pt": "TorchScript", "pointer.pt": "Git LFS", "plain.pkl": "`pickle`"}.items():
        with pytest.raises(GmlaasError, match=cause):
            read_saved(tmp_path / name)
