"""Model folders: `model.json`, `weights.safetensors` and, for a victim, `data.safetensors`.

An imported model's also holds its owner's files in `code/`, and `witness.safetensors`: one input with the
logits that it got at import. One on another server has no code, and its weights are the dataset's logits.
"""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import orjson
import safetensors.torch
import torch
from pydantic import Field
from torch import Tensor

from gmlaas_shared.backbones import Network, Spec
from gmlaas_shared.errors import BadFolder, BadModel, BadSetting, GmlaasError, Unsupported
from gmlaas_shared.models.imported.code import Code
from gmlaas_shared.models.imported.network import ImportedNetwork
from gmlaas_shared.models.imported.recipe import Recipe, build
from gmlaas_shared.models.remote import RemoteNetwork
from gmlaas_shared.protocol.upstream import Upstream
from gmlaas_shared.storage.claims import claim
from gmlaas_shared.storage.folders import corrupt, new_folder, read_manifest, require_free, write_json
from gmlaas_shared.storage.sealed import Sealed, read_checked, sha256

MANIFEST = "model.json"
NAMES = "names.json"
CODE = "code"

Tensors = Mapping[str, Tensor]
Names = Mapping[str, Sequence[str]]


class ModelInfo(Sealed, frozen=True):
    spec: Spec
    imported: Recipe | None = None
    upstream: Upstream | None = Field(default=None, exclude_if=lambda upstream: upstream is None)
    notes: dict[str, Any]  # how the model came about; nothing is rebuilt from these
    sha256: dict[str, str]


def model_name(folder: Path) -> str:
    """A model is served under its folder's name, which must therefore fit in a URL."""
    name = Path(os.path.abspath(folder)).name  # noqa: PTH100 (a link keeps its own name)
    if not re.fullmatch(r"\w[\w.+-]*", name):
        raise BadSetting(
            f"{name!r} cannot name a model: use only letters, digits and . _ + -, "
            "and start with a letter or digit"
        )
    return name


@contextmanager
def claim_model_folder(path: Path) -> Iterator[None]:
    """Hold `path` while a model is made for it. Refuses at once a place that could not be saved or served."""
    model_name(path)
    with claim(path):
        require_free(path)
        yield


def save_model(
    path: Path,
    model: Network,
    notes: Mapping[str, Any],
    data: Tensors | None = None,
    names: Names | None = None,
) -> ModelInfo:
    with new_folder(path) as folder:
        return write_model(folder, model, notes, {"data": data}, names)


def write_model(
    folder: Path,
    model: Network,
    notes: Mapping[str, Any],
    parts: Mapping[str, Tensors | None],
    names: Names | None,
) -> ModelInfo:
    def write(name: str, blob: bytes) -> str:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(blob)
        return sha256(blob)

    sums, recipe = {}, None
    for part, tensors in {"weights": model.state_dict(), **parts}.items():
        if tensors is not None:
            # Copies, because safetensors refuses tied weights.
            own = {name: t.to("cpu", copy=part == "weights").contiguous() for name, t in tensors.items()}
            sums[part] = write(f"{part}.safetensors", safetensors.torch.save(own))
    if names:
        sums["names"] = write(NAMES, orjson.dumps(names, option=orjson.OPT_INDENT_2))
    if isinstance(model, ImportedNetwork):
        code = {name: write(f"{CODE}/{name}", blob) for name, blob in sorted(model.code.files.items())}
        recipe = model.recipe.model_copy(update={"code": code})
    upstream = model.upstream if isinstance(model, RemoteNetwork) else None
    info = ModelInfo(spec=model.spec, imported=recipe, upstream=upstream, notes=dict(notes), sha256=sums)
    write_json(folder / MANIFEST, info.document())
    return info


def read_info(path: Path) -> ModelInfo:
    return read_manifest(path / MANIFEST, ModelInfo, "model")


def read_tensors(path: Path, part: str) -> dict[str, Tensor]:
    expected = read_info(path).sha256.get(part)
    if expected is None and part == "data":
        raise BadFolder(f"{path} holds no data: it is not a victim's folder from `gmlaas train` or `import`")
    return safetensors.torch.load(read_checked(path, f"{part}.safetensors", expected, "model"))


def read_names(path: Path) -> dict[str, list[str]]:
    """Of the classes and the rows, where the dataset had any."""
    expected = read_info(path).sha256.get("names")
    return {} if expected is None else dict(orjson.loads(read_checked(path, NAMES, expected, "model")))


def load_model(path: Path | str) -> Network:
    """Open a victim's folder or a run's `surrogate` as a module in eval mode that returns logits.

    Opening an imported model runs its owner's code. One on another server is asked whether it has changed.
    """
    info = read_info(path := Path(path))
    if info.upstream is not None:
        (remote := load_remote(path)).require_unchanged()
        return remote
    if (recipe := info.imported) is None:
        return load_untrusted(path)
    files = tuple(
        (name, read_checked(path, f"{CODE}/{name}", own, "model")) for name, own in recipe.code.items()
    )
    witness, code = read_tensors(path, "witness"), _code(path.absolute() / CODE, files)
    logits = witness.pop("logits")
    try:
        model = _with_weights(ImportedNetwork(info.spec, recipe, code, build(recipe, code)), path)
        with torch.no_grad():
            if not torch.allclose(model(**witness), logits, rtol=1e-3, atol=1e-3):
                raise BadModel("it no longer gives the answers that it gave at import")
    except GmlaasError as error:
        versions = ", ".join(f"{name} {version}" for name, version in recipe.packages.items())
        raise BadModel(f"cannot open {path}, which was imported with {versions}: {error}") from error
    return model


def load_remote(path: Path) -> RemoteNetwork:
    """Open a folder from `gmlaas import URL`, without asking its server anything."""
    info = read_info(path)
    assert info.upstream is not None
    witness = read_tensors(path, "witness") if "witness" in info.sha256 else {}
    return RemoteNetwork(info.spec, info.upstream, read_tensors(path, "weights"), witness).eval()


def load_untrusted(path: Path) -> Network:
    """Open a folder that anyone may have made. Only built-in architectures do, so none of its code runs."""
    if (info := read_info(path)).imported is not None:
        raise Unsupported(f"{path} is an imported model, and opening it here would run code that it names")
    if info.upstream is not None:
        raise Unsupported(f"{path} only names a server, which opening it here would send requests to")
    return _with_weights(Network(info.spec), path)


def _with_weights(model: Network, path: Path) -> Network:
    try:
        model.load_state_dict(read_tensors(path, "weights"))
    except RuntimeError:
        raise corrupt(path, "model", f"the weights do not fit {MANIFEST}") from None
    return model.eval()


@cache
def _code(folder: Path, files: tuple[tuple[str, bytes], ...]) -> Code:
    """Like any module, a model's files run once in a process."""
    return Code(folder, dict(files))
