"""Checkpoints as people save them, read without running pickles."""

import argparse
import pickle
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from gmlaas_shared.errors import BadModel

State = dict[str, Tensor]

# Plain data that training loops save beside the weights, such as their flags and their best accuracy.
HARMLESS: list[Any] = [
    argparse.Namespace,
    np.float64().__reduce__()[0],
    np.dtype,
    *(type(np.dtype(kind)) for kind in ("f4", "f8", "i4", "i8", "?")),
]
RESAVE = "save the weights alone with `torch.save(model.state_dict(), 'weights.pt')`"


def read_saved(file: Path, advice: str = RESAVE) -> Any:
    """What safetensors or `torch.save` wrote."""
    with file.open("rb") as stream:
        start = stream.read(9)
    try:
        if start[8:] == b"{":
            return safetensors.torch.load_file(file)
        with torch.serialization.safe_globals(HARMLESS), warnings.catch_warnings(action="ignore"):
            return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged file raises any of a dozen kinds
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            cause = "holds pickled objects, such as a whole module, and loading those could run any code"
        else:
            cause = "is not a whole safetensors or `torch.save` file"
        raise BadModel(f"{file} {cause}; {advice}") from None


def load_weights(module: nn.Module, saved: Any, file: Path) -> None:
    """Load the one state dict in `saved` that fits best, exactly, or say what is amiss."""
    own = module.state_dict(keep_vars=True)
    found = {where: _unprefixed(state, own) for where, state in _state_dicts(saved).items()}
    if not found:
        raise BadModel(f"{file} holds no state dict; {RESAVE}")
    overlaps = {where: len(state.keys() & own.keys()) for where, state in found.items()}
    best, *rivals = (where for where, count in overlaps.items() if count == max(overlaps.values()))
    if rivals and overlaps[best]:
        raise BadModel(f"{file} holds several sets of weights ({_some([best, *rivals])}); {RESAVE}")
    state = found[best]
    # safetensors keeps only one name of tied weights.
    by_identity = {id(own[name]): tensor for name, tensor in state.items() if name in own}
    state = {name: by_identity[id(t)] for name, t in own.items() if id(t) in by_identity} | state
    if faults := _misfits(own, state):
        raise BadModel(
            f"{file} does not fit the model: {'; '.join(faults)}. Are its arguments (--set) right?"
        )
    module.load_state_dict(state)
    for name, tensor in module.state_dict().items():
        if name in state and not torch.allclose(tensor, state[name].to(tensor), 0, 0, equal_nan=True):
            raise BadModel(f"the model ties {name} to other weights, from which it differs in {file}")


def _state_dicts(saved: Any, where: str = "") -> dict[str, State]:
    if not isinstance(saved, Mapping):
        return {}
    state = {name: t for name, t in saved.items() if isinstance(name, str) and isinstance(t, Tensor)}
    found = {where: state} if state else {}
    for name, inner in saved.items():
        found |= _state_dicts(inner, f"{where}.{name}".lstrip("."))
    return found


def _unprefixed(state: State, own: State) -> State:
    """Without what wrappers put before every name: `module.`, `_orig_mod.`, Lightning's `model.`."""
    choices = [state]
    while len({name.partition(".")[0] for name in state}) == 1 and all("." in name for name in state):
        choices.append(state := {name.partition(".")[2]: tensor for name, tensor in state.items()})
    return max(choices, key=lambda choice: len(choice.keys() & own.keys()))


def _misfits(own: State, state: State) -> list[str]:
    missing = [name for name in own if name not in state and not name.endswith("num_batches_tracked")]
    extra = [name for name in state if name not in own]
    shapes = [
        f"{name} is {list(state[name].shape)} in the file but {list(tensor.shape)} in the model"
        for name, tensor in own.items()
        if name in state and not nn.parameter.is_lazy(tensor) and tensor.shape != state[name].shape
    ]
    faults = {"it lacks ": missing, "the model has no ": extra, "": shapes}
    return [words + _some(names) for words, names in faults.items() if names]


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)
