"""A user's own files as a dataset. They are only ever read. `formats` has one module for each file format."""

import hashlib
from importlib import import_module
from pathlib import Path

from gmlaas_shared.datasets.files.formats import FORMATS, Source


def find_source(path: Path) -> Source | None:
    """The dataset at this path, if it holds one."""
    if not path.exists():  # so that a dataset's name does not import the parsers
        return None
    for module in FORMATS:
        source: Source | None = import_module(f"{__name__}.formats.{module}").find(path)
        if source:
            return source
    return None


def revision(source: str | Path) -> str:
    """A hash that changes with a dataset's files, for whatever caches by its path. A name has none."""
    if (found := find_source(Path(source))) is None:
        return ""
    sums = hashlib.sha256()
    for path in filter(Path.is_file, [*sorted(found.files.values()), found.options]):
        with path.open("rb") as file:
            sums.update(hashlib.file_digest(file, "sha256").digest())
    return sums.hexdigest()
