"""What a served model is, whatever its folder is called."""

import hashlib
from pathlib import Path
from typing import Any

import orjson

from gmlaas_server.defenses.storage import MANIFEST as FIT_MANIFEST
from gmlaas_server.defenses.storage import defense_path
from gmlaas_server.settings import Settings
from gmlaas_shared.modelfile import MANIFEST, read_info


def model_identity(folder: Path) -> str:
    """A digest of all that decides the undefended answers: architecture, weights, code and hosted data."""
    checksums = read_info(folder).sha256
    # The manifest as stored, so that a field that a later release adds cannot change the digest.
    manifest = orjson.loads((folder / MANIFEST).read_bytes())
    recipe = {name: value for name, value in (manifest.get("imported") or {}).items() if name != "packages"}
    return _digest([manifest["spec"], recipe, checksums["weights"], checksums.get("data")])


def policy_identity(folder: Path, settings: Settings, secret: bytes) -> str:
    """A digest of what else decides the answers: the output, the defenses, their fits and the secret."""
    defenses = settings.active_defenses()
    manifests = [defense_path(folder, name) / FIT_MANIFEST for name in defenses]
    fits = [manifest.read_text() for manifest in manifests if manifest.exists()]
    return _digest([settings.output, [*defenses.items()], fits, secret.hex()])


def _digest(value: Any) -> str:
    return hashlib.sha256(orjson.dumps(value, default=str, option=orjson.OPT_SORT_KEYS)).hexdigest()[:32]
