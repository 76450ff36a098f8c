"""Output folders that never overwrite anything, and files that are whole or absent."""

import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import orjson
from pydantic import BaseModel, ValidationError

from gmlaas_shared.errors import GmlaasError, one_line

Manifest = TypeVar("Manifest", bound=BaseModel)


def require_free(path: Path, hint: str = "choose another --out") -> None:
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise GmlaasError(f"{path} already exists and is not empty; {hint}")
    if path.resolve() == Path.cwd():
        raise GmlaasError("the output folder cannot be the working folder; name a new one inside it")


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """A scratch folder that becomes `path` only when the block succeeds."""
    require_free(path)
    scratch = _beside(path.resolve())
    scratch.mkdir(parents=True)
    try:
        yield scratch
        scratch.rename(path.resolve())  # fails if `path` was filled in the meantime
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def write_json(path: Path, document: Any) -> None:
    scratch = _beside(path)
    scratch.write_bytes(orjson.dumps(document, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE))
    scratch.replace(path)


def read_manifest(path: Path, schema: type[Manifest], kind: str) -> Manifest:
    """Read the JSON file that describes a stored folder. `schema` has the newest `format` as its default."""
    if not path.is_file():
        raise GmlaasError(f"{path.parent} is not a {kind} folder: it has no {path.name}")
    try:
        document = orjson.loads(path.read_bytes())
        if not isinstance(document, dict) or not isinstance(document.get("format"), int):
            raise ValueError("it is not a JSON object with a format number")
        if document["format"] > schema.model_fields["format"].default:
            raise GmlaasError(
                f"{path.parent} has {kind} format {document['format']}, which needs a newer gmlaas"
            )
        return schema.model_validate(document)
    except (ValueError, KeyError, TypeError) as error:
        cause = one_line(error) if isinstance(error, ValidationError) else error
        raise corrupt(path.parent, kind, f"{path.name}: {cause}") from None


def corrupt(folder: Path, kind: str, cause: str) -> GmlaasError:
    return GmlaasError(f"{folder} is a corrupt {kind} folder: {cause}")


def remove_scratch(folder: Path) -> None:
    """Remove what a killed process was still writing inside `folder`, which no other may be writing."""
    for path in list(folder.rglob(".*.partial")):
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


def _beside(path: Path) -> Path:
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
