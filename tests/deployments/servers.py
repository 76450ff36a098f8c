"""Triton, KServe and MLServer with a victim's GCN, each from PyPI in an environment of its own."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from benchmarks.processes import serving
from benchmarks.stack import HOST, free_port
from tests.environments import run

import gmlaas

PYTHON = "/usr/bin/python3.11"  # Debian 12's, since these servers trail Python's releases
REQUIREMENTS = {
    # Left unpinned, the two instrumentations resolve to releases that MLServer cannot use.
    "mlserver": [
        "mlserver==1.7.1",
        "opentelemetry-instrumentation-fastapi==0.50b0",
        "opentelemetry-instrumentation-grpc==0.50b0",
    ],
    "kserve": ["kserve==0.21.0"],
    "triton": ["nvidia-pytriton==0.7.0"],  # NVIDIA's wheel, with the server's own binary
}


def save_weights(victim: Path, file: Path) -> None:
    np.savez(file, **{name: each.numpy() for name, each in gmlaas.load_model(victim).state_dict().items()})


@contextmanager
def deployment(server: str, victim: Path, folder: Path) -> Iterator[tuple[str, int]]:
    """Install and start it in `folder`. Yields its URL and its process's id."""
    save_weights(victim, folder / "weights.npz")
    uv, python, port = [sys.executable, "-m", "uv"], folder / "venv/bin/python", free_port()
    run([*uv, "venv", "--python", PYTHON, folder / "venv"])
    run([*uv, "pip", "install", "--python", python, *REQUIREMENTS[server]])
    command: list[str | Path] = [python, Path(__file__).with_name(f"on_{server}.py"), str(port)]
    url = f"http://{HOST}:{port}"
    with serving(command, f"{url}/v2/models/numbered/ready", folder, HOME=str(folder)) as pid:
        yield url, pid
