"""Arrays by name, with errors that point at the entry at fault."""

import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import polars as pl
import torch
from numpy.typing import NDArray
from torch import Tensor

from gmlaas_shared.datasets.files.table import as_text
from gmlaas_shared.errors import BadData

Array = NDArray[Any]


class Arrays:
    """A file's arrays, each read once, when it is asked for."""

    def __init__(self, path: Path, stored: Mapping[str, Array]) -> None:
        self.path, self._stored = path, stored
        self._read: dict[str, Array] = {}

    @property
    def unread(self) -> list[str]:
        return [key for key in self._stored if key not in self._read]

    @property
    def integers(self) -> set[str]:
        """Of those that were read."""
        return {key for key, array in self._read.items() if array.dtype.kind in "iu"}

    def error(self, key: str, cause: str) -> BadData:
        return BadData(f"{self.path}, array {key!r}: {cause}")

    def key(self, *names: str) -> str | None:
        if len(found := [name for name in names if name in self._stored]) > 1:
            raise BadData(f"{self.path} has both {found[0]!r} and {found[1]!r}: keep one")
        return next(iter(found), None)

    def read(self, key: str, kinds: str = "biuf") -> Array:
        try:
            array = self._read[key] if key in self._read else self._stored[key]
        except (KeyError, ValueError, BadZipFile, zlib.error, EOFError) as error:
            pickled = "it holds Python objects, which are never unpickled; save numbers or dtype=str"
            raise self.error(key, pickled if "pickle" in str(error) else f"cannot be read: {error}") from None
        if array.dtype.kind not in kinds:
            raise self.error(key, f"it holds {array.dtype}, not numbers")
        self._read[key] = array
        return array

    def whole(self, key: str, below: int) -> Tensor:
        array = self.read(key)
        if array.size and (array.dtype.kind == "f" or array.min() < 0 or array.max() >= below):
            wrong = (array < 0) | (array >= below) | (array != np.floor(array))
            self.refuse(key, array, wrong, f"not from 0 to {below - 1}")
        return torch.from_numpy(np.require(array, np.int64, ["C", "W"]))

    def floats(self, key: str, rows: int | None = None) -> Tensor:
        """[rows, columns]."""
        array = self.read(key)
        if array.ndim not in (1, 2) or (not array.size if rows is None else len(array) != rows):
            raise self.error(key, f"its shape is {array.shape}, not ({rows or 'rows'}, features)")
        values = self.finite(key, array)
        return values if values.ndim == 2 else values[:, None]

    def finite(self, key: str, array: Array) -> Tensor:
        with np.errstate(over="ignore"):
            values = np.require(array, np.float32, ["C", "W"])
        if not (finite := np.isfinite(values)).all():
            self.refuse(key, array, ~finite, "not a finite 32-bit number")
        return torch.from_numpy(values)

    def one_each(self, key: str, values: Tensor, count: int) -> Tensor:
        if values.numel() != count:
            raise self.error(key, f"it has {values.numel():,} values, where {count:,} are needed")
        return values.flatten()

    def text(self, key: str, rows: int | None) -> pl.Series:
        array = self.read(key, "biufSU")
        if rows is not None and array.shape not in ((rows,), (rows, 1)):
            raise self.error(key, f"its shape is {array.shape}, where {rows:,} values are needed")
        return as_text(pl.Series(array.ravel().astype(str) if array.dtype.kind == "S" else array.ravel()))

    def sparse(self, name: str) -> Any:
        from scipy.sparse import csr_array

        if (key := self.key(f"{name}_data", f"{name}_matrix.data")) is None:
            return None
        *parts, shape = (self.read(key[:-4] + part) for part in ("data", "indices", "indptr", "shape"))
        try:
            (matrix := csr_array(tuple(parts), tuple(shape))).check_format()
        except (ValueError, TypeError) as error:
            raise self.error(key, f"this is not a CSR matrix: {error}") from None
        return matrix

    def refuse(self, key: str, array: Array, wrong: Array, cause: str) -> None:
        if wrong.any():
            at = [int(index) for index in np.unravel_index(wrong.argmax(), wrong.shape)]
            raise self.error(key, f"at {at} is {array[tuple(at)]}, {cause}")


@contextmanager
def open_npz(path: Path) -> Iterator[Arrays]:
    """Pickles are never loaded."""
    with path.open("rb") as file:
        try:
            stored = np.lib.npyio.NpzFile(file, allow_pickle=False)
        except BadZipFile:
            raise BadData(f"{path} is not an .npz file, or is cut short") from None
        yield Arrays(path, stored)
