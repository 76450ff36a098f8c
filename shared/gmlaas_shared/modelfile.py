"""Model folders: `model.json`, `weights.safetensors` and, for a victim, `data.safetensors`."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
from pydantic import BaseModel
from torch import Tensor

from gmlaas_shared.backbones import Network, Spec
from gmlaas_shared.errors import GmlaasError
from gmlaas_shared.folders import new_folder, read_manifest, write_json

MANIFEST = "model.json"


class ModelInfo(BaseModel, frozen=True):
    format: int = 1
    spec: Spec
    notes: dict[str, Any]  # how the model came about; nothing is rebuilt from these
    sha256: dict[str, str]


def save_model(
    path: Path, model: Network, notes: Mapping[str, Any], data: Mapping[str, Tensor] | None = None
) -> ModelInfo:
    with new_folder(path) as folder:
        sums = {}
        for part, tensors in {"weights": model.state_dict(), "data": data}.items():
            if tensors is not None:
                blob = safetensors.torch.save({name: t.cpu().contiguous() for name, t in tensors.items()})
                (folder / f"{part}.safetensors").write_bytes(blob)
                sums[part] = hashlib.sha256(blob).hexdigest()
        info = ModelInfo(spec=model.spec, notes=dict(notes), sha256=sums)
        write_json(folder / MANIFEST, info.model_dump())
    return info


def read_info(path: Path) -> ModelInfo:
    return read_manifest(path / MANIFEST, ModelInfo, "model")


def read_tensors(path: Path, part: str) -> dict[str, Tensor]:
    expected, file = read_info(path).sha256.get(part), path / f"{part}.safetensors"
    if expected is None:
        raise GmlaasError(f"{path} holds no {part}: it is not a victim's folder from `gmlaas train`")
    if not file.is_file() or hashlib.sha256(blob := file.read_bytes()).hexdigest() != expected:
        raise GmlaasError(f"{path} is a corrupt model folder: {file.name} is missing or fails its checksum")
    return safetensors.torch.load(blob)


def load_model(path: Path | str) -> Network:
    """Open a victim's folder or a run's `surrogate` as a module in eval mode that returns logits."""
    path = Path(path)
    model, weights = Network(read_info(path).spec), read_tensors(path, "weights")
    try:
        model.load_state_dict(weights)
    except RuntimeError:
        raise GmlaasError(f"{path} is a corrupt model folder: the weights do not fit {MANIFEST}") from None
    return model.eval()
