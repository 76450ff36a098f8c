"""Running a model's own Python files, apart from every other module."""

import builtins
import itertools
import pkgutil
import sys
import threading
from collections.abc import Mapping, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

_numbers = itertools.count()


class Code(MetaPathFinder, Loader):
    """`files`, by their path below `folder`, as the modules of one private package.

    Their imports of each other are sent there too. So two models may each have a `model.py`, none can hide an
    installed module, and what runs is the bytes that were checksummed, never a cached `.pyc`.
    """

    def __init__(self, folder: Path, files: Mapping[str, bytes]) -> None:
        self.folder, self.files = folder, dict(files)
        self.lock = threading.RLock()  # for whoever runs it: a pass may keep values on `self` or in globals
        self._package = f"_gmlaas_code_{next(_numbers)}"
        sys.meta_path.insert(0, self)

    def resolve(self, target: str) -> Any:
        """What `package.module:name` names, here or else among the installed modules."""
        top = target.partition(":")[0].partition(".")[0]
        return pkgutil.resolve_name(f"{self._package}.{target}" if self.locate(top) else target)

    def describe(self, error: BaseException) -> str:
        """One line, with the place in these files where it was raised."""
        place, trace = "", error.__traceback__
        while trace:
            if trace.tb_frame.f_globals.get("__loader__") is self:
                place = f" ({Path(trace.tb_frame.f_code.co_filename).name}, line {trace.tb_lineno})"
            trace = trace.tb_next
        text = " ".join(str(error).replace(f"{self._package}.", "").split())
        return f"{type(error).__name__}: {text:.300}{place}"

    def locate(self, stem: str) -> tuple[Path, str | None] | None:
        """The root folder of the module `a/b`, and its file, which a namespace package lacks."""
        for file in (f"{stem}/__init__.py", f"{stem}.py"):
            if file in self.files:
                return self.folder, file
        return (self.folder, None) if any(file.startswith(f"{stem}/") for file in self.files) else None

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, inner = name.partition(".")
        if package != self._package:
            return None
        found = self.locate(inner.replace(".", "/")) if inner else (self.folder, None)
        if found is None:
            return None
        root, file = found
        if file is None:
            return ModuleSpec(name, self, is_package=True)
        # With nowhere to search, no other finder can add a file that has no checksum.
        within: list[str] | None = [] if file.endswith("/__init__.py") else None
        spec = spec_from_file_location(name, root / file, loader=self, submodule_search_locations=None)
        assert spec is not None
        spec.submodule_search_locations, spec.loader_state = within, file
        return spec

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        if (file := module.__spec__.loader_state) is not None:
            vars(module)["__builtins__"] = vars(builtins) | {"__import__": self._import}
            exec(compile(self.files[file], str(module.__file__), "exec", dont_inherit=True), vars(module))

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Sequence[str] = (), level: int = 0
    ) -> ModuleType:
        top = name.partition(".")[0]
        if level or not self.locate(top):
            return __import__(name, globals, locals, fromlist, level)
        module = __import__(f"{self._package}.{name}", globals, locals, fromlist)
        return module if fromlist else sys.modules[f"{self._package}.{top}"]
