"""What cells share, each made once and kept in the cache: victims, fitted defenses and honest costs."""

import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock

from gmlaas.experiments.cell import Cell, fingerprint
from gmlaas.experiments.sources import own_revision, source_revision
from gmlaas.trials.honest import HonestCost, honest_cost
from gmlaas.trials.hosting import Deployment
from gmlaas.trials.processes import ProcessPool
from gmlaas_server.defense_parts.storage import defense_path
from gmlaas_server.defenses import build_defense
from gmlaas_server.offline.defending import defend
from gmlaas_server.offline.training import train
from gmlaas_server.settings import exact_settings
from gmlaas_shared.datasets import revision
from gmlaas_shared.storage.folders import new_folder, write_json

FIT_SEED = 0  # public, so that a study repeats. These fits are served only to its own attacks.


def defended_victim(cell: Cell, cache: Path, scratch: Path, device: str) -> Path:
    """A model folder in `scratch` that links to the cell's victim and its fitted defenses."""
    settings = cell.victim.model_dump(exclude_none=True)
    # The folder's name is the served model's, which allows fewer characters than a dataset's.
    dataset = re.sub(r"^\W|[^\w.+-]", "_", Path(cell.dataset).name.partition(":")[0])
    name = f"{dataset}-{cell.victim.arch}-{fingerprint([_versioned(cell.dataset), settings])}"

    def make(out: Path) -> None:
        train(cell.dataset, out=scratch / "trained", device=device, **settings)
        _move(scratch / "trained", out)

    if cell.victim.folder:
        name, trained = f"own-{cell.victim.checksum}", Path(cell.victim.folder)
    else:
        trained = _once(cache / "victims" / name, make)
    (folder := scratch / name).mkdir()
    for file in trained.iterdir():
        if file.name != "defenses":  # the study fits its own
            (folder / file.name).symlink_to(file)
    for defense, given in exact_settings(**cell.policy).active_defenses().items():
        if build_defense(defense, given).needs_fit:
            _link_defense(folder, defense, given, cell.defender_pool, cache, device)
    return folder


def cached_honest_cost(processes: ProcessPool, cell: Cell, deployment: Deployment, cache: Path) -> HonestCost:
    same = {name: value for name, value in cell.policy.items() if name != "output"}
    key = fingerprint([same, _versioned(cell.defender_pool), cell.split, cell.seed])
    defenses = exact_settings(**cell.policy).active_defenses()
    key += "".join(source_revision(build_defense(*each)) for each in defenses.items())

    def measure(out: Path) -> None:
        write_json(out, honest_cost(processes, deployment, cell.split).model_dump())

    path = _once(cache / "utility" / f"{deployment.victim.name}-{key}", measure)
    return HonestCost.model_validate_json(path.read_bytes())


def _link_defense(
    victim: Path, name: str, given: dict[str, Any], pool: str | None, cache: Path, device: str
) -> None:
    defense, link = build_defense(name, given), defense_path(victim, name)
    key = fingerprint([defense.model_dump(mode="json", exclude=set(defense.adjustable)), _versioned(pool)])
    key += source_revision(defense)

    def fit(out: Path) -> None:
        fixed = {setting: value for setting, value in given.items() if setting not in defense.adjustable}
        defend(victim, name, pool=pool, settings=fixed, seed=FIT_SEED, device=device)
        _move(link, out)

    fitted = _once(cache / "defenses" / f"{victim.name}-{link.name}-{key}", fit)
    link.parent.mkdir(exist_ok=True)
    link.symlink_to(fitted)


def _move(made: Path, out: Path) -> None:
    """Things are made outside the cache, so that a cell that is killed leaves nothing in it."""
    with new_folder(out) as folder:
        shutil.copytree(made, folder, dirs_exist_ok=True)
    shutil.rmtree(made)


def _versioned(source: str | None) -> str | None:
    """So that edited files never find what was made from the old ones."""
    return source and source + revision(source)


def _once(path: Path, make: Callable[[Path], object]) -> Path:
    path = path.with_name(f"{path.name}-{own_revision()}")
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".{path.name}.lock")):
        if not path.exists():
            make(path)
    return path
