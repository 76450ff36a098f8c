"""What a model is, whatever its folder is called."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import orjson

from gmlaas_shared.models.folder import MANIFEST, read_info
from gmlaas_shared.storage.sealed import sha256


class Identity(NamedTuple):
    digest: str  # of all that decides the undefended answers: architecture, weights, code and hosted data
    checksums: Mapping[str, str]  # of its files, by which format 1 of the store knew it


def model_identity(folder: Path) -> Identity:
    checksums = read_info(folder).sha256
    # The manifest as stored, so that a field that a later release adds cannot change the digest.
    manifest = orjson.loads((folder / MANIFEST).read_bytes())
    stored = manifest.get("imported") or {}
    recipe = {name: value for name, value in stored.items() if name not in ("packages", "keeps_apart")}
    parts = [manifest["spec"], recipe, checksums["weights"], checksums.get("data")]
    return Identity(sha256(orjson.dumps(parts, option=orjson.OPT_SORT_KEYS))[:32], checksums)
