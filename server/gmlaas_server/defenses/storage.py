"""Fitted defenses, each in `defenses/NAME` of its model's folder, beside the untouched weights."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

import safetensors.torch

from gmlaas_server.defenses import build_defense
from gmlaas_server.defenses.base import Defense, State
from gmlaas_server.predictor import Predictor
from gmlaas_shared.errors import GmlaasError
from gmlaas_shared.folders import read_manifest, write_json
from gmlaas_shared.modelfile import read_info
from gmlaas_shared.sealed import Sealed, read_checked, sha256

MANIFEST = "defense.json"
STATE = "state.safetensors"


class DefenseInfo(Sealed, frozen=True):
    name: str
    settings: dict[str, Any]
    pool: str | None
    seed: int
    victim_sha256: str  # of the weights that it was fitted to
    sha256: str = ""


def defense_path(model: Path, name: str) -> Path:
    return model / "defenses" / quote(name, safe="")


def write_defense(folder: Path, info: DefenseInfo, state: State) -> DefenseInfo:
    blob = safetensors.torch.save({name: t.detach().cpu().contiguous().clone() for name, t in state.items()})
    (folder / STATE).write_bytes(blob)
    info = info.model_copy(update={"sha256": sha256(blob)})
    write_json(folder / MANIFEST, info.document())
    return info


def is_missing(model: Path, name: str, given: Mapping[str, Any]) -> bool:
    """Whether serving with these settings needs a fit that the folder does not hold."""
    if not (folder := defense_path(model, name)).exists():
        return build_defense(name, given).needs_fit
    return bool(_changed(read_manifest(folder / MANIFEST, DefenseInfo, "defense"), given))


def open_defense(model: Path, name: str, given: Mapping[str, Any], victim: Predictor) -> Defense:
    """The defense, ready to serve, with the settings that it was fitted with unless `given` adjusts them."""
    defense, state = build_defense(name, given), {}
    if defense.needs_fit:
        fit = f"gmlaas defend {shlex.quote(str(model))} --defense {shlex.quote(name)}"
        if not (folder := defense_path(model, name)).exists():
            raise GmlaasError(f"{name} is not fitted to {model}: run `{fit}` first")
        info = read_manifest(folder / MANIFEST, DefenseInfo, "defense")
        if info.victim_sha256 != read_info(model).sha256["weights"]:
            raise GmlaasError(f"{folder} was fitted to other weights: run `{fit} --replace`")
        for setting in _changed(info, given):
            raise GmlaasError(
                f"{name} was fitted with {setting} {info.settings.get(setting)}; "
                f"to change it, run `{fit} --replace --set {setting}={given[setting]}`"
            )
        defense = build_defense(name, {**info.settings, **given})
        blob = read_checked(folder, STATE, info.sha256, "defense")
        state = {key: tensor.to(victim.device) for key, tensor in safetensors.torch.load(blob).items()}
    defense.attach(victim, state)
    return defense


def _changed(info: DefenseInfo, given: Mapping[str, Any]) -> list[str]:
    """The given settings that the fit read, and read otherwise."""
    fitted, wanted = (build_defense(info.name, {**info.settings, **each}) for each in ({}, given))
    return [
        name
        for name in given
        if name not in fitted.adjustable and getattr(fitted, name) != getattr(wanted, name)
    ]
