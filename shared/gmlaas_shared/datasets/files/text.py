"""A file's bytes or text, whether it is compressed or not."""

import lzma
import zlib
from importlib import import_module
from pathlib import Path
from zipfile import BadZipFile, ZipFile

from gmlaas_shared.errors import BadData

COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma", ".zst": "compression.zstd", ".zip": "zipfile"}


def inner(path: Path) -> Path:
    """`edges.csv` for `edges.csv.gz`."""
    return path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path


def read_bytes(path: Path, most: int = -1) -> bytes:
    suffix = path.suffix.lower()
    if suffix not in COMPRESSIONS:
        with path.open("rb") as stream:
            return stream.read(most)
    library = import_module(COMPRESSIONS[suffix])
    try:
        if suffix == ".zip":
            return _only_member(path, most)
        with library.open(path) as stream:
            return bytes(stream.read(most))
    except (OSError, EOFError, zlib.error, lzma.LZMAError, getattr(library, "ZstdError", BadZipFile)):
        raise BadData(f"{path} is not a {suffix} file, or is cut short") from None


def read_text(path: Path) -> str:
    """With every line ending as a line feed."""
    try:
        text = read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        row = error.object.count(b"\n", 0, error.start) + 1
        raise BadData(f"{path}, row {row}: the text is not UTF-8; save the file as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def _only_member(path: Path, most: int) -> bytes:
    with ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not name.endswith("/") and "__MACOSX" not in name]
        if len(names) != 1:
            raise BadData(f"{path} holds {len(names)} files, not one: unpack it")
        with archive.open(names[0]) as stream:
            return stream.read(most)
