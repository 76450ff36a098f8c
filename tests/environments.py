"""Clean virtual environments that cost seconds: gmlaas is really installed, its dependencies are borrowed."""

import os
import subprocess
import sys
import sysconfig
import tomllib
import venv
from collections.abc import Sequence
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement

CHECKOUT = Path(__file__).parents[1]


def run(command: Sequence[str | Path], **options: Any) -> str:
    """The output of a command that must succeed."""
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, f"{command} failed:\n{done.stdout[-3000:]}\n{done.stderr[-3000:]}"
    return str(done.stdout)


def new_environment(folder: Path) -> dict[str, str]:
    """Make an environment with pip and what pyproject.toml requires. Returns the variables that activate it.

    Only declared dependencies are lent, so importing anything else fails as it would for a user.
    """
    venv.create(folder, symlinks=True)
    (borrowed := folder / "borrowed").mkdir()
    declared = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["dependencies"]
    for name, source in _top_level_files(["pip", *declared]).items():
        (borrowed / name).symlink_to(source)
    site_packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    (site_packages / "borrowed.pth").write_text(str(borrowed))

    outside = [path for path in os.get_exec_path() if Path(path) != Path(sys.executable).parent]
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return inherited | {"PATH": os.pathsep.join([str(folder / "bin"), *outside])}


def _top_level_files(requirements: Sequence[str]) -> dict[str, Path]:
    """Where these requirements, and all that they require in turn, lie in the running environment."""
    found: dict[str, Path] = {}
    seen: set[tuple[str, ...]] = set()
    pending = [Requirement(text) for text in requirements]
    while pending:
        wanted = pending.pop()
        if (key := (wanted.name, *wanted.extras)) in seen:
            continue
        seen.add(key)
        package = distribution(wanted.name)
        assert package.files is not None, f"{wanted.name} does not list its files"
        names = {file.parts[0] for file in package.files} - {"..", "__pycache__"}
        found |= {name: Path(str(package.locate_file(name))) for name in names}
        for needed in map(Requirement, package.requires or []):
            if not needed.marker or any(needed.marker.evaluate({"extra": e}) for e in ("", *wanted.extras)):
                pending.append(needed)
    return found
