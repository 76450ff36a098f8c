"""`gmlaas experiment`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import gmlaas
from gmlaas_shared.errors import GmlaasError


def experiment(
    file: Annotated[Path, Argument(metavar="FILE.toml")],
    out: Annotated[Path, Option(help="For tables and plots. Running again continues.")],
    cache: Annotated[Path | None, Option(help="Victims and finished cells, to share. [OUT/cache]")] = None,
    jobs: Annotated[int, Option(min=1, help="Cells to run at once, on one core each.")] = 1,
    dask: Annotated[str | None, Option(metavar="ADDRESS", help="Run cells on this Dask cluster.")] = None,
    redis: Annotated[str | None, Option(metavar="URL", help="Meter in this Redis, which is faster.")] = None,
) -> None:
    """Run a grid of dataset, victim, policy, attack and seed."""
    records = gmlaas.experiment(file, out=out, cache=cache, jobs=jobs, dask=dask, redis=redis)
    print((out / "summary.md").read_text("utf-8"))
    if failed := sum(record.error is not None for record in records):
        raise GmlaasError(f"{failed} of {len(records)} cells failed; the same command tries them again")
