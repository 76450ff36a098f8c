"""Train, serve and attack a generated graph of ogbn-arxiv's size, and report time and peak memory."""

import gzip
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from gmlaas.experiments.tables import Row, markdown

NODES, EDGES, FEATURES, CLASSES = 169_343, 1_166_243, 128, 40
EPOCHS, BUDGET = 20, 10_000  # memory peaks in the first epoch, and the graph's labels mean nothing


def generate(root: Path) -> None:
    """Noisy class centres, joined mostly within a class, written in ogbn-arxiv's own layout."""
    random = np.random.default_rng(0)
    labels = np.arange(NODES) % CLASSES
    x = 0.05 * random.normal(size=(CLASSES, FEATURES))[labels] + 0.1 * random.normal(size=(NODES, FEATURES))
    source, target = random.integers(NODES - CLASSES, size=(2, EDGES))
    target += (random.random(EDGES) < 0.65) * ((source - target) % CLASSES)
    train, valid, test = np.split(random.permutation(NODES), [90_941, 120_740])
    files = {"raw/node-feat": x, "raw/node-label": labels, "raw/edge": np.stack([source, target], 1)}
    for name, values in (
        files | {"split/time/train": train, "split/time/valid": valid, "split/time/test": test}
    ).items():
        path = root / "ogbn_arxiv" / f"{name}.csv.gz"
        path.parent.mkdir(parents=True, exist_ok=True)
        with gzip.open(path, "wt", compresslevel=1) as file:
            np.savetxt(file, values, "%.3f" if values is x else "%d", ",")


def start(folder: Path, command: str) -> subprocess.Popen[str]:
    arguments = [sys.executable, "-m", "gmlaas", *command.split()]
    environment = os.environ | {"GMLAAS_DATA": str(folder)}
    return subprocess.Popen(arguments, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True)


def finish(step: str, process: subprocess.Popen[str], began: float) -> Row:
    assert process.stdout is not None
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) > 0:
        raise SystemExit(f"{step} failed")
    print(output, end="", file=sys.stderr)
    return {
        "step": step,
        "seconds": round(time.monotonic() - began),
        "peak GB": f"{usage.ru_maxrss / 1e6:.1f}",
    }


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        generate(folder := Path(name))

        def run(step: str, command: str) -> Row:
            return finish(step, start(folder, command), time.monotonic())

        rows = [run(f"train, {EPOCHS} epochs", f"train --dataset ogbn-arxiv --epochs {EPOCHS} --out victim")]
        server, began = (
            start(folder, "serve --model victim --port 0 --key-file key --rate off"),
            time.monotonic(),
        )
        try:
            assert server.stdout is not None
            url = server.stdout.readline().split()[-1]
            for method in ("trident", "boundary"):
                attack = f"attack {url} --key-file key --method {method} --budget {BUDGET} --out {method}"
                rows.append(run(f"{method}, {BUDGET:,} queries", attack))
        finally:
            server.terminate()
        rows += [finish("serve both", server, began), run("evaluate", "evaluate boundary --victim victim")]
    print(markdown(rows))


if __name__ == "__main__":
    main()
