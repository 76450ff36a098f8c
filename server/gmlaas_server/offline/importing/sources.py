"""Finding the files that a model's folder must carry."""

import importlib.util
import site
import sys
import sysconfig
from collections.abc import Iterable
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

from gmlaas_server.offline.importing.refusals import refuse_script
from gmlaas_shared.errors import BadModel, BadSetting
from gmlaas_shared.models.imported.code import Code

# Wherever gmlaas runs these are there, even if here they run from a checkout.
PROVIDED = {"gmlaas", "gmlaas_attacker", "gmlaas_server", "gmlaas_shared", "torch", "torch_geometric"}
LIBRARIES = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]


class Sources(Code):
    """Reads the owner's modules as they are imported: those in `folder`, and any other that is not installed.

    An editable install counts as not installed, since its files will change.
    """

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, {})
        self._roots: dict[str, Path | None] = {}
        self._before = set(sys.modules)
        importlib.invalidate_caches()

    def locate(self, stem: str) -> tuple[Path, str | None] | None:
        if (top := stem.partition("/")[0]) not in self._roots:
            self._roots[top] = _own_root(top, self._find(top))
        if (root := self._roots[top]) is None:
            return None
        for file in (f"{stem}/__init__.py", f"{stem}.py"):
            if (root / file).is_file():
                self.files.setdefault(file, (root / file).read_bytes())
                return root, file
        return (root, None) if (root / stem).is_dir() else None

    def exec_module(self, module: ModuleType) -> None:
        if module.__spec__ and (file := module.__spec__.loader_state):
            refuse_script(file, self.files[file])
        super().exec_module(module)

    def packages(self) -> dict[str, str]:
        """The installed ones that these files use, and their versions."""
        used = {top for top, root in self._roots.items() if root is None} | {"torch", "torch_geometric"}
        loaded = sorted(used & sys.modules.keys() - sys.stdlib_module_names)
        return {top: str(getattr(sys.modules[top], "__version__", "(no version)")) for top in loaded}

    def require_complete(self) -> None:
        for name in sys.modules.keys() - self._before:
            if _own_root(name, getattr(sys.modules[name], "__spec__", None)) == self.folder:
                raise BadModel(f"{name} is loaded by name, so it cannot be copied: use `import {name}`")

    def _find(self, top: str) -> ModuleSpec | None:
        if top in sys.stdlib_module_names or top == "__main__":
            return None
        spec = PathFinder.find_spec(top, [str(self.folder), *sys.path])
        has_no_spec = top in sys.modules and getattr(sys.modules[top], "__spec__", None) is None
        return spec if spec or has_no_spec else importlib.util.find_spec(top)


def locate_factory(given: str) -> tuple[str, Path]:
    """As `package.module:name`, and the folder to look in first."""
    module, _, name = given.rpartition(":")
    folder = Path.cwd()
    if module.endswith(".py"):
        if not (file := Path(module)).is_file():
            raise BadModel(f"there is no file {module}")
        module, folder = file.stem, file.absolute().parent
    if not all(part.isidentifier() for part in f"{module}.{name}".split(".")):
        raise BadSetting(f"name the factory as package.module:factory or file.py:factory, not {given!r}")
    if module == "__main__":
        raise BadModel(f"move {name} into a file of its own, so that the model's folder can carry it")
    return f"{module}:{name}", folder


def _own_root(top: str, spec: ModuleSpec | None) -> Path | None:
    if spec is None or top in PROVIDED:
        return None
    places: Iterable[str] = spec.submodule_search_locations or [spec.origin or ""]
    place = Path(next(iter(places))).absolute()
    if place.name not in (top, f"{top}.py"):  # compiled, or not a top-level module
        return None
    installed = any(place.resolve().is_relative_to(Path(library).resolve()) for library in LIBRARIES)
    return None if installed else place.parent
