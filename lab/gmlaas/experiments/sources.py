"""Noticing that gmlaas, or a user's own attack or defense, was edited, so that no cached result is stale."""

import ast
import hashlib
import pkgutil
import re
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.machinery import ModuleSpec
from importlib.resources import files
from importlib.util import find_spec, resolve_name
from pathlib import Path

from pydantic import BaseModel

BUILT_IN = ("gmlaas", "gmlaas_shared", "gmlaas_server", "gmlaas_attacker")
LIBRARIES = [Path(sysconfig.get_path(name)) for name in ("stdlib", "platstdlib", "purelib", "platlib")]
NAMED_MODULE = re.compile(r'"(\w[\w.]*):\w[\w.]*"')  # of a setting such as "package.module:Class"


@cache
def own_revision() -> str:
    """A checksum of gmlaas's own code. Any part of it may change a result."""
    paths = [path for package in BUILT_IN for path in sorted(Path(str(files(package))).rglob("*.py"))]
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in paths)).hexdigest()[:16]


def source_revision(plugin: BaseModel) -> str:
    """A checksum of the user's code that an attack or defense runs. Empty for a built-in.

    That is its module, those of the plug-ins that its settings name, and all that these import, except
    from other installed libraries. Nothing is imported to find them, so an import in a function counts too.
    """
    waiting = [type(plugin).__module__, *NAMED_MODULE.findall(plugin.model_dump_json())]
    own_packages = {name.partition(".")[0] for name in waiting}
    sources: dict[str, bytes] = {}
    while waiting:
        for spec in _find(waiting.pop()):
            file = Path(spec.origin or "")
            if spec.name in sources or not file.is_file():
                continue
            if spec.name.partition(".")[0] in own_packages or not any(map(file.is_relative_to, LIBRARIES)):
                sources[spec.name] = file.read_bytes()
                waiting += _imports(spec, sources[spec.name])
    if not sources:
        return ""
    return hashlib.sha256(b"\0".join(sources[name] for name in sorted(sources))).hexdigest()[:16]


def _find(name: str) -> Iterator[ModuleSpec]:
    """The packages that lead to `name`, and then its own module, as far as they exist."""
    package, *parts = name.split(".")
    if package in BUILT_IN:
        return
    try:
        spec = find_spec(package)
    except ValueError:  # a module that was made at run time
        return
    while spec:
        yield spec
        spec = _submodule(spec, parts.pop(0)) if parts else None


def _submodule(package: ModuleSpec, name: str) -> ModuleSpec | None:
    finders = filter(None, map(pkgutil.get_importer, package.submodule_search_locations or []))
    return next(filter(None, (finder.find_spec(f"{package.name}.{name}") for finder in finders)), None)


def _imports(spec: ModuleSpec, source: bytes) -> Iterator[str]:
    """The names in its import statements, which may be modules."""
    with suppress(SyntaxError, ValueError):  # a compiled module, or one that will fail when it is imported
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and (spec.parent or not node.level):
                parent = resolve_name("." * node.level + (node.module or ""), spec.parent)
                yield from (f"{parent}.{alias.name}" for alias in node.names)
