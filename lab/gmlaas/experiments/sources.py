"""Noticing that a user's own attack or defense was edited, so that no stale result comes from the cache."""

import ast
import hashlib
import sys
import sysconfig
from collections.abc import Iterator
from importlib.util import resolve_name
from pathlib import Path
from types import ModuleType

BUILT_IN = ("gmlaas", "gmlaas_shared", "gmlaas_server", "gmlaas_attacker")
LIBRARIES = [Path(sysconfig.get_path(name)) for name in ("stdlib", "platstdlib", "purelib", "platlib")]


def source_revision(plugin: object) -> str:
    """A checksum of the plugin's module and the user's other modules that it loads. Empty for a built-in."""
    sources: dict[str, bytes] = {}
    waiting = [sys.modules[type(plugin).__module__]]
    while waiting:
        module = waiting.pop()
        if module.__name__ in sources or module.__name__.partition(".")[0] in BUILT_IN:
            continue
        if (file := _file_of(module)) and not (sources and any(map(file.is_relative_to, LIBRARIES))):
            sources[module.__name__] = file.read_bytes()
            imported = _imports(module, sources[module.__name__]) if file.suffix == ".py" else []
            waiting += [sys.modules[name] for name in imported if name in sys.modules]
    if not sources:
        return ""
    return hashlib.sha256(b"".join(sources[name] for name in sorted(sources))).hexdigest()[:16]


def _imports(module: ModuleType, source: bytes) -> Iterator[str]:
    """The names in its import statements, which may be modules."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (module.__package__ or not node.level):
            yield (parent := resolve_name("." * node.level + (node.module or ""), module.__package__))
            yield from (f"{parent}.{alias.name}" for alias in node.names)


def _file_of(module: ModuleType) -> Path | None:
    file = Path(getattr(module, "__file__", None) or "")
    return file if file.is_file() else None
