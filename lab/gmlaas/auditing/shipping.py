"""The fits that the recommended policy is served with. The audit's own follow its public seed."""

import shutil
import stat
from collections.abc import Collection
from pathlib import Path

from gmlaas.auditing.policies import Defenses, Policy
from gmlaas_server.defense_parts.storage import read_fit
from gmlaas_server.offline.seeds import GUESSABLE
from gmlaas_shared.storage.claims import LOCK
from gmlaas_shared.storage.folders import SCRATCH


def copy_model(model: Path, copy: Path) -> Path:
    """A copy that defenses can be fitted into, even if the original is read-only."""
    # The audit's own output may be in the making inside the model's folder.
    shutil.copytree(model, copy, ignore=shutil.ignore_patterns(f".*{LOCK}", f".*{SCRATCH}"))
    for folder in [copy, *filter(Path.is_dir, copy.rglob("*"))]:
        folder.chmod(folder.stat().st_mode | stat.S_IWUSR)
    return copy


def fits_to_renew(measured: Path, given: Policy, chosen: Policy, fitted: Collection[str]) -> Defenses:
    """Those that the audit `fitted` into the folder `measured`, and guessable ones that it would turn on."""
    defenses = {}
    for name in chosen.defenses:
        if (fit := read_fit(measured, name)) is None:
            continue
        # A fit records only its pool's name, which may not lead to the files.
        renewable = name not in given.defenses and fit.pool is None
        if name in fitted or (fit.seed < GUESSABLE and renewable):
            defenses[name] = fit.settings
    return defenses
