"""Checkpoints as people save them, read without running pickles."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn

from gmlaas_server.offline.importing.old_layers import State, rewritten, upgrade
from gmlaas_shared.datasets.files.options import note
from gmlaas_shared.datasets.files.saved import PICKLED, Saved, load_saved
from gmlaas_shared.errors import BadData, BadModel

RESAVE = "save the weights alone with `torch.save(model.state_dict(), 'weights.pt')`"
# What torch.compile, DataParallel and their like put into the names of whatever they wrap.
WRAPPERS = {"_orig_mod", "module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
TRAINING = re.compile(r"(?i)[^.]*(loss|criteri|metric|class_weight|pos_weight|n_averaged)|(b?ce|nll|xent)\.")
SCALING = re.compile(r"(?i)mean|std|scale|norm|bias|shift|offset|temperature|(\b|_)(mu|sigma|min|max)\b")
DEEPEST = 8  # containers inside containers, of which a file may make a loop


class Candidate(NamedTuple):
    """Some of a checkpoint's tensors, which may be the model's."""

    where: str
    state: State  # by the model's names, as far as it has them
    beside: State  # in the same state dict, outside the model's prefix
    rewritten: list[str]  # layers that cannot take their old weights


def read_saved(file: Path, advice: str = RESAVE) -> Any:
    """What safetensors or `torch.save` wrote."""
    if file.is_dir():
        raise BadModel(f"{file} is a folder: name the file in it, or if it is a sharded checkpoint, {advice}")
    with file.open("rb") as stream:
        start = stream.read(9)
    try:
        return safetensors.torch.load_file(file) if start[8:] == b"{" else load_saved(file, advice)
    except safetensors.SafetensorError:
        raise BadModel(f"{file} is not a whole safetensors file; {advice}") from None
    except BadData as error:
        raise BadModel(str(error)) from None


def load_weights(module: nn.Module, saved: Any, file: Path) -> None:
    """Load the one state dict in `saved` that fits best, exactly, or say what is amiss."""
    own = module.state_dict(keep_vars=True)
    best = _best(module, saved, file)
    if best.rewritten:
        raise BadModel(
            f"{file} is from an older PyG release, whose {_some(best.rewritten)} computed something else; "
            "copy that release's class into your code, or train again"
        )
    unused = [name for name in best.state if name not in own and TRAINING.match(name)]
    state = {name: tensor for name, tensor in best.state.items() if name not in unused}
    # safetensors keeps only one name of tied weights.
    by_identity = {id(own[name]): tensor for name, tensor in state.items() if name in own}
    state = {name: by_identity[id(t)] for name, t in own.items() if id(t) in by_identity} | state
    if faults := _misfits(own, state):
        raise BadModel(f"{file} does not fit the model: {faults}")
    if needed := [name for name, tensor in best.beside.items() if _may_change_answers(name, tensor)]:
        raise BadModel(
            f"{file} has {_some(needed)} beside the model's weights, and its answers may depend on them; "
            f"import the class that holds them all, or {RESAVE}"
        )
    if unused := [*unused, *best.beside]:
        note(f"{file}: left out {_some(unused)}, which the model does not have")
    module.load_state_dict(state)
    for name, tensor in module.state_dict().items():
        if name in state and not torch.allclose(tensor, state[name].to(tensor), 0, 0, equal_nan=True):
            raise BadModel(f"the model ties {name} to other weights, from which it differs in {file}")


def _best(module: nn.Module, saved: Any, file: Path) -> Candidate:
    own = module.state_dict(keep_vars=True)
    if isinstance(saved, Mapping) and {"pytorch-lightning_version", "state_dict"} <= saved.keys():
        saved = saved["state_dict"]  # which Lightning itself would load, whatever its callbacks keep
    parts = {_bare(name).partition(".")[0] for name in own}
    found = [
        _candidate(module, state, where, prefix)
        for where, state in _state_dicts(saved, parts).items()
        for prefix in _prefixes(state, parts)
    ]
    fits = [len(each.state.keys() & own.keys()) for each in found]
    values = saved.values() if isinstance(saved, Mapping) else [saved]
    if not any(fits) and any(isinstance(value, Saved) and _is_module(value) for value in values):
        raise BadModel(f"{file} {PICKLED}; {RESAVE}")
    if not found:
        raise BadModel(f"{file} holds no state dict; {RESAVE}")
    if not any(fits):
        return max(found, key=lambda each: len(each.state))
    best, *rivals = (each for each, count in zip(found, fits, strict=True) if count == max(fits))
    if others := [each.where for each in rivals if each.where != best.where]:
        raise BadModel(f"{file} holds several sets of weights ({_some([best.where, *others])}); {RESAVE}")
    return best


def _state_dicts(saved: Any, parts: set[str], where: tuple[str, ...] = ()) -> dict[str, State]:
    """Wherever they are. Those saved apart under the names of the model's `parts` also count as one."""
    if not isinstance(saved, Mapping | list | tuple) or len(where) > DEEPEST:
        return {}
    state: State = {}
    found: dict[str, State] = {}
    for name, inner in saved.items() if isinstance(saved, Mapping) else enumerate(saved):
        if isinstance(name, str) and isinstance(inner, Tensor):
            state[name] = inner
        elif name in parts and isinstance(inner, Mapping):
            state |= {f"{name}.{key}": t for key, t in inner.items() if isinstance(t, Tensor)}
        found |= _state_dicts(inner, parts, (*where, str(name)))
    return {".".join(where): state} | found if state else found


def _prefixes(state: State, parts: set[str]) -> list[str]:
    """What may stand before the model's own names, as Lightning's `model.` does."""
    paths = [name.split(".") for name in state]
    ends = ((path, at) for path in paths for at in range(1, len(path)) if path[at] in parts)
    return list(dict.fromkeys(["", *(".".join(path[:at]) + "." for path, at in ends)]))


def _candidate(module: nn.Module, saved: State, where: str, prefix: str) -> Candidate:
    own = module.state_dict(keep_vars=True)
    state = {name.removeprefix(prefix): t for name, t in saved.items() if name.startswith(prefix)}
    # A part of the model may be saved under a second name too.
    held = {tensor.data_ptr() for tensor in state.values() if tensor.layout == torch.strided}
    beside = {name: t for name, t in saved.items() if not name.startswith(prefix)}
    beside = {name: t for name, t in beside.items() if t.layout != torch.strided or t.data_ptr() not in held}
    names = {_bare(name): name for name in own}
    bare = {_bare(name): tensor for name, tensor in state.items()}
    old = []
    if own.keys() != state.keys() and (len(names), len(bare)) == (len(own), len(state)):
        old = _upgrade_layers(module, bare, set(names))
        state = {names.get(name, name): tensor for name, tensor in bare.items()}
    return Candidate(_bare(f"{where}.{prefix}").strip("."), state, beside, old)


def _upgrade_layers(module: nn.Module, state: State, own: set[str]) -> list[str]:
    """In place. The result names the layers that cannot be upgraded."""
    old = []
    for path, layer in module.named_modules(remove_duplicate=False):
        start = f"{_bare(path)}.".lstrip(".")
        wanted = {name.removeprefix(start) for name in own if name.startswith(start)}
        given = {name.removeprefix(start): state.pop(name) for name in list(state) if name.startswith(start)}
        if given.keys() != wanted:
            given = upgrade(layer, given, wanted)
            if kind := rewritten(layer, given):
                old.append(kind)
        state |= {start + name: tensor for name, tensor in given.items()}
    return list(dict.fromkeys(old))


def _bare(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in WRAPPERS)


def _is_module(saved: Saved) -> bool:
    return isinstance(saved.state, Mapping) and "_parameters" in saved.state


def _may_change_answers(name: str, tensor: Tensor) -> bool:
    """Another layer or a scaling may. A loss's weights and a metric's counts do not."""
    is_layer = tensor.ndim > 1 and tensor.is_floating_point()
    return not TRAINING.match(name) and (is_layer or SCALING.search(name) is not None)


def _misfits(own: State, state: State) -> str:
    missing = [name for name in own if name not in state and not name.endswith("num_batches_tracked")]
    extra = [name for name in state if name not in own]
    shapes = [
        f"{name} is {list(state[name].shape)} in the file but {list(tensor.shape)} in the model"
        for name, tensor in own.items()
        if name in state and not nn.parameter.is_lazy(tensor) and tensor.shape != state[name].shape
    ]
    faults = {"it lacks ": missing, "the model has no ": extra, "": shapes}
    found = "; ".join(words + _some(names) for words, names in faults.items() if names)
    if missing and extra and not shapes:  # arguments change sizes and counts, and seldom names
        return f"{found}. Was it saved from this class, with these layers?"
    return found and f"{found}. Are its arguments (--set) right?"


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)
