"""What `torch.save` wrote, read by torch's `weights_only` loader, which runs no pickle.

That loader refuses a file for any class that it does not know, such as PyG's `Data` or a training run's
settings. Here each gets a stand-in that only keeps what was saved, so nothing is imported or called.
"""

import re
import warnings
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self
from zipfile import ZipFile, is_zipfile

import numpy as np
import torch
from numpy.typing import NDArray

from gmlaas_shared.errors import BadData

MOST_CLASSES = 200
PICKLED = "holds pickled objects, such as a whole module, and loading those could run any code"
# The loader adds items only to plain dicts and lists, so their subclasses need stand-ins of their own.
DICTS = re.compile(r"(?i).*(dict|CfgNode|Munch|Bunch|DotMap|Box)")
LISTS = re.compile(r"(?i).*(deque|list)")


class Saved:
    """Stands in for an object. The subclass has the full name of that object's class."""

    arguments: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *arguments: Any) -> Self:
        saved = super().__new__(cls)
        saved.arguments = arguments
        return saved

    def __setstate__(self, state: Any) -> None:
        self.state = state


def load_saved(file: Path, advice: str) -> Any:
    """Tensors and plain containers as they were, and a `Saved` for any other object."""
    stand_ins: dict[str, type] = {}
    while len(stand_ins) < MOST_CLASSES:
        allowed: list[Any] = [(stand_in, name) for name, stand_in in stand_ins.items()]
        try:
            with _only_allowing(allowed), warnings.catch_warnings(action="ignore"):
                return torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # a damaged file raises any of a dozen kinds
            unknown = re.search(r"GLOBAL (\S+) was not an allowed global", str(error))
            # The loader's message leaves out the module of a built-in.
            name = unknown and (unknown[1] if "." in unknown[1] else f"builtins.{unknown[1]}")
            if not name or name in stand_ins:
                raise BadData(f"{file} {_cause(file, str(error), advice)}") from None
            stand_ins[name] = _stand_in(name)
    raise BadData(f"{file} {PICKLED}; {advice}")


def as_array(saved: Any) -> NDArray[Any] | None:
    """A tensor or a NumPy array or scalar of numbers as an array, and None for anything else."""
    if isinstance(saved, torch.Tensor):
        dense = saved.detach().to_dense()
        return (dense.float() if dense.dtype == torch.bfloat16 else dense).numpy()
    kind = type(saved).__name__
    if not kind.endswith(("multiarray._reconstruct", "multiarray.scalar")):
        return None
    try:
        if kind.endswith("scalar"):
            (dtype, content), shape, by_columns = saved.arguments, (), False
        else:
            _, shape, dtype, by_columns, content = saved.state
        values = np.frombuffer(content, dtype.state[1] + dtype.arguments[0])
        return values.reshape(shape, order="F" if by_columns else "C")
    except (TypeError, ValueError, AttributeError, IndexError):  # an array of Python objects
        return None


@contextmanager
def _only_allowing(allowed: list[Any]) -> Iterator[None]:
    """Libraries allow classes of their own on import, which would make the result depend on imports."""
    others = torch.serialization.get_safe_globals()
    torch.serialization.clear_safe_globals()
    try:
        with torch.serialization.safe_globals(allowed):
            yield
    finally:
        torch.serialization.add_safe_globals(others)


def _stand_in(name: str) -> type:
    plain = OrderedDict if DICTS.fullmatch(name) else list if LISTS.fullmatch(name) else None
    return type(name, (Saved,), {"__new__": lambda *_: plain()} if plain else {})


def _cause(file: Path, error: str, advice: str) -> str:
    with file.open("rb") as stream:
        start = stream.read(64)
    members = []
    if is_zipfile(file):
        with ZipFile(file) as archive:
            members = [Path(name).name for name in archive.namelist()]
    if "constants.pkl" in members:
        return (
            "is a TorchScript archive, and loading one runs its code; if you trust it, take its weights out "
            f"with `torch.save(torch.jit.load({file.name!r}).state_dict(), 'weights.pt')`"
        )
    if "archive_format" in members or "serialized_exported_program.json" in members:
        return f"is a program saved by `torch.export`, and loading one runs its code; {advice}"
    if start.startswith(b"version https://git-lfs"):
        return "is only a Git LFS pointer; fetch the file itself with `git lfs pull`"
    if file.suffix.lower() == ".onnx":
        return f"is an ONNX model, which has no torch weights; {advice}"
    if re.search("GLOBAL|unrecognized function|Can only", error):
        return f"{PICKLED}; {advice}"
    if re.match(b"\x80[\x03-\x05]", start) or (members and "Unsupported operand" in error):
        return f"was written by `pickle`, or with a `pickle_protocol` that cannot be read safely; {advice}"
    return f"is not a whole safetensors or `torch.save` file; {advice}"
