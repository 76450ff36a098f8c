"""`gmlaas demo`: the whole job in one call."""

import shutil
import sys
from pathlib import Path

from gmlaas.auditing.report import Report
from gmlaas.auditing.run import audit
from gmlaas.trials.hosting import own_device
from gmlaas_server.offline.training import train
from gmlaas_shared.storage.claims import claim
from gmlaas_shared.storage.folders import contents, require_free

KEYS = 5
REQUESTS = 300
# flip is only for comparison: it shows what false answers cost honest clients.
CANDIDATES = ("guard", "tiebreak", "flip")


def demo(
    dataset: str = "digits", *, out: Path | str, budget: int = 3000, runs: int = 3, device: str | None = None
) -> Report:
    """Train a victim into `out`, and write a small audit of it there, with TRIDENT among the attacks."""
    out = Path(out)
    victim, existed = out / "victim", out.exists()
    with claim(out):
        require_free(out)
        try:
            print(f"Training a victim on {dataset}", file=sys.stderr)
            train(dataset, out=victim, device=own_device(device))
            return audit(
                victim,
                out=out,
                budget=budget,
                keys=KEYS,
                runs=runs,
                requests=min(REQUESTS, budget // 10),
                candidates=CANDIDATES,
                methods=["trident"],
                device=device,
                honest_only=True,
            )
        except BaseException:
            if contents(out) == [victim]:  # alone, it would only stop the same command from running again
                shutil.rmtree(victim if existed else out)
            raise
