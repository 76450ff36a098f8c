"""Checksums of a stored folder's manifest and files."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import orjson
from pydantic import BaseModel, model_validator

from gmlaas_shared.storage.folders import corrupt


class Sealed(BaseModel, frozen=True):
    """A manifest that notices damage to its own fields, `notes` aside."""

    oldest_format: ClassVar[int] = 2

    format: int = 2

    def document(self) -> dict[str, Any]:
        fields = self.model_dump()
        return fields | {"checksum": _checksum(fields)}

    @model_validator(mode="before")
    @classmethod
    def _intact(cls, given: Any) -> Any:
        stored = isinstance(given, dict) and "format" in given
        if stored and given.get("checksum") != _checksum(given):
            raise ValueError("it fails its own checksum")
        return given


def sha256(blob: bytes) -> str:
    return hashlib.sha256(blob).hexdigest()


def read_checked(folder: Path, name: str, expected: str | None, kind: str) -> bytes:
    if not (file := folder / name).is_file() or sha256(blob := file.read_bytes()) != expected:
        raise corrupt(folder, kind, f"{name} is missing or fails its checksum")
    return blob


def _checksum(fields: Mapping[str, Any]) -> str:
    covered = {name: value for name, value in fields.items() if name not in ("notes", "checksum")}
    return sha256(orjson.dumps(covered, option=orjson.OPT_SORT_KEYS))
