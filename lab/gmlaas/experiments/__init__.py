"""`gmlaas experiment`: a grid of dataset, victim, policy, attack and seed, from a TOML file to tables."""

import os
import sys
from contextlib import closing
from pathlib import Path

from gmlaas.experiments.cell import Cell, Record, read_record
from gmlaas.experiments.execution import Storage, run_cells
from gmlaas.experiments.grid import cells_of
from gmlaas.experiments.report import OPTIONAL, write_report
from gmlaas.experiments.sources import own_revision
from gmlaas.experiments.study import Study, read_study
from gmlaas.trials.hosting import own_device
from gmlaas_server.defenses import build_defense
from gmlaas_server.settings import exact_settings
from gmlaas_shared.errors import BadSetting
from gmlaas_shared.storage.claims import claim
from gmlaas_shared.storage.folders import new_folder, publish, require_free, scratch_folder, write_json

MARKER = "study.json"
CELLS = "cells"


def experiment(
    file: Path | str,
    *,
    out: Path | str,
    cache: Path | str | None = None,
    jobs: int = 1,
    dask: str | None = None,
    redis: str | None = None,
    device: str | None = None,
) -> list[Record]:
    """Run the cells of `file` that `cache` does not hold yet, and write tables and plots to `out`.

    A cell that fails is returned with its `error`, and is tried again next time. Cells run in `jobs` local
    processes, or on the Dask cluster at the address `dask`. Victims run on `device`: by default
    GMLAAS_DEVICE, or else the CPU.
    """
    file, out = Path(file), Path(out)
    study = read_study(file)
    cells = cells_of(study, file.parent)
    storage = Storage(Path(cache or out / "cache").resolve(), redis, own_device(device))
    with claim(out):
        if not (out / MARKER).exists():
            require_free(out)
        _prepare(out, study, storage)
        records = _records(study, cells, storage, jobs, dask)
        _replace_report(out, study, records)
    return records


def _prepare(out: Path, study: Study, storage: Storage) -> None:
    """Make the folders, and mark `out` as a study's, so that the same command may continue there."""
    existing = next(
        folder for folder in (storage.cache / CELLS, storage.cache, *storage.cache.parents) if folder.exists()
    )
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        raise BadSetting(f"cannot write to {storage.cache}: {existing} is not a writable folder")
    if not (out / MARKER).exists():
        with new_folder(out) as folder:
            write_json(folder / MARKER, study.model_dump(mode="json"))
    (storage.cache / CELLS).mkdir(parents=True, exist_ok=True)


def _records(study: Study, cells: list[Cell], storage: Storage, jobs: int, dask: str | None) -> list[Record]:
    def path(cell: Cell) -> Path:
        return storage.cache / CELLS / f"{cell.id}.json"

    stored = {cell.id: read_record(path(cell)) for cell in cells if path(cell).exists()}
    done = {name: record for name, record in stored.items() if _is_current(record)}
    todo = list({cell.id: cell for cell in cells if cell.id not in done}.values())
    print(f"{study.title}: {len(todo)} cells to run, {len(done)} already finished", file=sys.stderr)
    with closing(run_cells(todo, storage, jobs, dask)) as finishing:
        for count, record in enumerate(finishing, 1):
            done[record.cell.id] = record
            if not record.error:
                write_json(path(record.cell), record.model_dump(mode="json"))
            outcome = f"failed: {record.error}" if record.error else f"refused: {record.refused}"
            outcome = f"fidelity {record.result.fidelity:.1%}" if record.result else outcome
            print(f"[{count}/{len(todo)}] {record.cell}: {outcome}", file=sys.stderr)
    # A cached cell may come from a study that names it otherwise.
    return [done[cell.id].model_copy(update={"cell": cell}) for cell in cells]


def _is_current(record: Record) -> bool:
    if "source" in record.versions:
        return record.versions["source"] == own_revision()
    # From 0.1.0, whose results still hold except against the defenses that judge keys.
    defenses = exact_settings(**record.cell.policy).active_defenses()
    return not any(build_defense(name, settings).judges_keys for name, settings in defenses.items())


def _replace_report(out: Path, study: Study, records: list[Record]) -> None:
    """An earlier run's files stay until all the new ones are written."""
    with scratch_folder(out) as folder:
        write_json(folder / MARKER, study.model_dump(mode="json"))
        write_report(study, records, folder)
        outdated = [name for name in OPTIONAL if not (folder / name).exists()]
        publish(folder, out)
    for name in outdated:
        (out / name).unlink(missing_ok=True)
