"""Keys as users hand them over."""

import os
import re
from pathlib import Path

from gmlaas_shared.errors import GmlaasError


def read_key(path: Path | str) -> str:
    try:
        return clean_key(Path(path).read_text("utf-8-sig", errors="replace"), str(path))
    except OSError as error:
        raise GmlaasError(f"cannot read the key file {path}: {error.strerror}") from None


def clean_key(text: str, source: str) -> str:
    """Checked here because an HTTP library's own complaint would quote the key."""
    if not re.fullmatch(r"[!-~]+", key := text.strip()):
        raise GmlaasError(f"{source} does not hold a key: expected one line of ASCII without spaces")
    return key


def find_key(variable: str, file: Path | None) -> str | None:
    """The key in `file`, else in the environment variable, else in the file that `variable`_FILE names."""
    if file is None and os.environ.get(variable):
        return clean_key(os.environ[variable], variable)
    path = file or os.environ.get(f"{variable}_FILE")
    return read_key(path) if path else None
