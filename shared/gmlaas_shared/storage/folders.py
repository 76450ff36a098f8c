"""Output folders that never overwrite anything, and files that are whole or absent."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import orjson
from pydantic import BaseModel, ValidationError

from gmlaas_shared.errors import BadFolder, BadSetting, OutputTaken, one_line
from gmlaas_shared.storage.claims import LOCK, claim, hidden_path

SCRATCH = ".partial"


def require_free(path: Path, hint: str = "choose another --out") -> None:
    """Refuse a folder that holds anything, that cannot be written, or that another command is writing."""
    with claim(path):
        if path.exists() and (not path.is_dir() or contents(path)):
            raise OutputTaken(f"{path} already exists and is not empty; {hint}")
    if path.resolve() == Path.cwd():
        raise BadSetting("the output folder cannot be the working folder; name a new one inside it")


def contents(folder: Path) -> list[Path]:
    """What `folder` holds, apart from locks and scratch."""
    return [path for path in folder.glob("*") if not (path.match(f".*{LOCK}") or path.match(f".*{SCRATCH}"))]


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """A scratch folder that becomes `path` only when the block succeeds."""
    with scratch_folder(path) as scratch:
        require_free(path)
        yield scratch
        require_free(path)  # another program may have filled it in the meantime
        publish(scratch, path)


@contextmanager
def scratch_folder(path: Path) -> Iterator[Path]:
    """Claim `path`, and give an empty folder on the same disk, which is removed when the block ends."""
    with claim(path):
        scratch = hidden_path(path.resolve(), SCRATCH)
        shutil.rmtree(scratch, ignore_errors=True)  # a killed command's
        try:
            scratch.mkdir()
            yield scratch
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def publish(scratch: Path, path: Path) -> None:
    """Move all that `scratch` holds into `path`: in one step if that is empty, else file by file."""
    if any(path.glob("*")):
        for entry in list(scratch.iterdir()):
            entry.replace(path / entry.name)
    else:
        scratch.rename(path.resolve())


def write_file(path: Path, content: bytes, *, private: bool = False) -> None:
    """Any old file stays until the new one is on the disk. Only its owner can read a `private` one."""
    scratch = path.with_name(f".{path.name}.{secrets.token_hex(4)}{SCRATCH}")
    opener = partial(os.open, mode=0o600 if private else 0o666)
    try:
        with open(scratch, "xb", opener=opener) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_json(path: Path, document: Any, *, private: bool = False) -> None:
    content = orjson.dumps(document, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE)
    write_file(path, content, private=private)


def read_manifest[Manifest: BaseModel](path: Path, schema: type[Manifest], kind: str) -> Manifest:
    """Read the JSON file that describes a stored folder. `schema` has the newest `format` as its default."""
    if not path.is_file():
        raise BadFolder(f"{path.parent} is not a {kind} folder: it has no {path.name}")
    try:
        document = orjson.loads(path.read_bytes())
        if not isinstance(document, dict) or not isinstance(document.get("format"), int):
            raise ValueError("it is not a JSON object with a format number")
        found = f"{path.parent} has {kind} format {document['format']}"
        if document["format"] > schema.model_fields["format"].default:
            raise BadFolder(f"{found}, which needs a newer gmlaas")
        if document["format"] < getattr(schema, "oldest_format", 1):
            raise BadFolder(f"{found}, which no release of gmlaas wrote or reads; make it again")
        return schema.model_validate(document)
    except (ValueError, KeyError, TypeError) as error:
        cause = one_line(error) if isinstance(error, ValidationError) else error
        raise corrupt(path.parent, kind, f"{path.name}: {cause}") from None


def corrupt(folder: Path, kind: str, cause: str) -> BadFolder:
    return BadFolder(f"{folder} is a corrupt {kind} folder: {cause}")


def remove_scratch(folder: Path) -> None:
    """Remove what a killed process was still writing inside `folder`, which no other may be writing."""
    for path in [*folder.rglob(f".*{LOCK}"), *folder.rglob(f".*{SCRATCH}")]:
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
