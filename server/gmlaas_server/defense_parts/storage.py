"""Fitted defenses, each in `defenses/NAME` of its model's folder, beside the untouched weights."""

import shlex
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

import safetensors.torch
from pydantic import Field

from gmlaas_server.defenses import build_defense
from gmlaas_server.defenses.base import Defense, State
from gmlaas_server.inference.predictor import Predictor
from gmlaas_server.offline.seeds import GUESSABLE
from gmlaas_shared.errors import BadFolder, BadSetting, GmlaasError, Unsupported
from gmlaas_shared.models.folder import read_info
from gmlaas_shared.storage.folders import publish, read_manifest, scratch_folder, write_file, write_json
from gmlaas_shared.storage.sealed import Sealed, read_checked, sha256

MANIFEST = "defense.json"
STATE = "state.safetensors"
WAITING = "state-{}.safetensors"  # by its checksum, while a fit is being replaced


class DefenseInfo(Sealed, frozen=True):
    format: int = 3
    name: str
    settings: dict[str, Any]
    pool: str | None
    seed: int = Field(repr=False)  # a secret
    victim_sha256: str  # of the weights that it was fitted to
    sha256: str = ""


def defense_path(model: Path, name: str) -> Path:
    return model / "defenses" / quote(name, safe="")


def write_defense(folder: Path, info: DefenseInfo, state: State) -> DefenseInfo:
    """Store a fit, for its owner's eyes only. However this ends, `folder` holds the old fit or the new."""
    blob = safetensors.torch.save({name: t.detach().cpu().contiguous().clone() for name, t in state.items()})
    info = info.model_copy(update={"sha256": sha256(blob)})
    with scratch_folder(folder) as scratch:
        write_file(scratch / STATE, blob, private=True)
        write_json(scratch / MANIFEST, info.document(), private=True)
        if not (folder / MANIFEST).exists():
            publish(scratch, folder)
            return info
        # Two files cannot be replaced in one step. So the new state waits beside the old, under a name that
        # only the new manifest leads to, and replacing the manifest is what switches from one to the other.
        waiting = (scratch / STATE).replace(folder / WAITING.format(info.sha256))
        (scratch / MANIFEST).replace(folder / MANIFEST)
        waiting.replace(folder / STATE)
        for abandoned in folder.glob(WAITING.format("*")):
            abandoned.unlink()
    return info


def read_fit(model: Path, name: str) -> DefenseInfo | None:
    """How the defense was fitted to this model, if it was."""
    if not (folder := defense_path(model, name)).exists():
        return None
    try:
        return read_manifest(folder / MANIFEST, DefenseInfo, "defense")
    except PermissionError:
        raise BadFolder(
            f"{folder} is private to the user who fitted it: run as that user, or chown it to this one"
        ) from None


def seed_warnings(model: Path, names: Collection[str]) -> Iterator[str]:
    for name in names:
        if (fit := read_fit(model, name)) and fit.seed < GUESSABLE:
            yield (
                f"{name} was fitted with a guessable seed, so an attacker could rebuild its random parts. "
                "Fit it again with `gmlaas defend --replace`, and give no --seed."
            )


def is_missing(model: Path, name: str, given: Mapping[str, Any]) -> bool:
    """Whether serving with these settings needs a fit that the folder does not hold."""
    if (info := read_fit(model, name)) is None:
        return build_defense(name, given).needs_fit
    return bool(_changed(info, given))


def require_kind(model: Path, name: str, defense: Defense) -> None:
    """Refuse a model that the defense cannot work on."""
    info = read_info(model)
    spec, upstream = info.spec, info.upstream
    if spec.kind not in defense.kinds:
        raise Unsupported(f"{name} defends models that give {' or '.join(defense.kinds)}, not {spec.kind}")
    if defense.plain_inputs_only and (spec.edge_inputs or any(spec.categories)):
        inputs = " and ".join(spec.edge_inputs) or "coded columns"
        raise Unsupported(f"{name} defends models of plain numbers on nodes, but this one takes {inputs}")
    if upstream and defense.needs == "weights":
        raise Unsupported(f"{name} needs the model's weights, but {model} only asks another server")
    if upstream and defense.needs_scores and not upstream.gives_scores and spec.kind != "values":
        raise Unsupported(f"{name} needs scores, but the server behind {model} gives only labels")


def open_defense(model: Path, name: str, given: Mapping[str, Any], victim: Predictor) -> Defense:
    """The defense, ready to serve, with the settings that it was fitted with unless `given` adjusts them."""
    defense, state = build_defense(name, given), {}
    require_kind(model, name, defense)
    if defense.needs_fit:
        fit = f"gmlaas defend {shlex.quote(str(model))} --defense {shlex.quote(name)}"
        folder = defense_path(model, name)
        if (info := read_fit(model, name)) is None:
            raise BadFolder(f"{name} is not fitted to {model}: run `{fit}` first")
        if info.victim_sha256 != read_info(model).sha256["weights"]:
            raise BadFolder(f"{folder} was fitted to other weights: run `{fit} --replace`")
        for setting in _changed(info, given):
            raise BadSetting(
                f"{name} was fitted with {setting} {info.settings.get(setting)}; "
                f"to change it, run `{fit} --replace --set {setting}={given[setting]}`"
            )
        defense = build_defense(name, {**info.settings, **given})
        try:
            blob = _read_state(folder, info)
        except GmlaasError:
            if read_fit(model, name) != info:  # it was replaced just now
                return open_defense(model, name, given, victim)
            raise
        state = {key: tensor.to(victim.device) for key, tensor in safetensors.torch.load(blob).items()}
    defense.attach(victim, state)
    return defense


def fit_description(model: Path, name: str) -> str:
    """What the owner should know of the stored fit, if anything."""
    if (info := read_fit(model, name)) is None:
        return ""
    state = safetensors.torch.load(_read_state(defense_path(model, name), info))
    return build_defense(name, info.settings).describe_fit(state)


def _read_state(folder: Path, info: DefenseInfo) -> bytes:
    with suppress(GmlaasError, FileNotFoundError):
        return read_checked(folder, WAITING.format(info.sha256), info.sha256, "defense")
    return read_checked(folder, STATE, info.sha256, "defense")


def _changed(info: DefenseInfo, given: Mapping[str, Any]) -> list[str]:
    """The given settings that the fit read, and read otherwise."""
    fitted, wanted = (build_defense(info.name, {**info.settings, **each}) for each in ({}, given))
    return [
        name
        for name in given
        if name not in fitted.adjustable and getattr(fitted, name) != getattr(wanted, name)
    ]
