"""Keys as users hand them over."""

import os
import re
from pathlib import Path

from gmlaas_shared.errors import BadSetting


def read_key(path: Path | str) -> str:
    return clean_key(_read(path), str(path))


def clean_key(text: str, source: str) -> str:
    """Checked here because an HTTP library's own complaint would quote the key."""
    if not re.fullmatch(r"[!-~]+", key := text.strip()):
        raise BadSetting(f"{source} does not hold a key: expected one line of ASCII without spaces")
    return key


def clean_keys(text: str, source: str) -> list[str]:
    """The different keys in `text`, one on each line."""
    lines = [line for line in text.splitlines() if line.strip()] or [""]
    return list(dict.fromkeys(clean_key(line, source) for line in lines))


def find_key(variable: str, file: Path | None) -> str | None:
    found = find_text(variable, file)
    return clean_key(*found) if found else None


def find_keys(variable: str, file: Path | None) -> list[str]:
    found = find_text(variable, file)
    return clean_keys(*found) if found else []


def find_text(variable: str, file: Path | None) -> tuple[str, str] | None:
    """The text and name of `file`, else of the variable, else of the file that `variable`_FILE names."""
    if file is None and os.environ.get(variable):
        return os.environ[variable], variable
    path = file or os.environ.get(f"{variable}_FILE")
    return (_read(path), str(path)) if path else None


def _read(path: Path | str) -> str:
    try:
        return Path(path).read_text("utf-8-sig", errors="replace")
    except OSError as error:
        raise BadSetting(f"cannot read the key file {path}: {error.strerror}") from None
