"""MLServer and LitServe, each from PyPI in its own environment, in several set-ups. They count nothing."""

import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

import orjson

from benchmarks import wires
from benchmarks.apps.answering import VARIABLE
from benchmarks.endpoints import Endpoint, Load
from benchmarks.processes import Processes, serving
from benchmarks.stack import HOST, ROOT, free_port
from benchmarks.workloads import IDS, LARGE, PAIRS
from gmlaas_shared.storage.folders import write_json

REST, GRPC, CUSTOM, LITSERVE = "MLServer REST", "MLServer gRPC", "MLServer custom route", "LitServe"

REQUIREMENTS = {
    "mlserver": [
        "mlserver==1.7.1",
        # Left unpinned, these two resolve to releases that MLServer cannot use.
        "opentelemetry-instrumentation-fastapi==0.50b0",
        "opentelemetry-instrumentation-grpc==0.50b0",
        "uvloop==0.21.0",  # on later ones, its parallel workers do not start
        # These only make it faster.
        "httptools==0.9.0",
        "pybase64==1.6.0",
    ],
    "litserve": ["litserve==0.2.19"],
}
PYTHONS = {"mlserver": ">=3.11,<3.13", "litserve": sys.executable}  # MLServer runs on no newer one
LITSERVE_SETUPS: list[dict[str, object]] = [
    {},
    {"max_batch_size": 16, "batch_timeout": 0.005},
    {"max_batch_size": 16, "batch_timeout": 0.005, "api_servers": 2, "workers": 2},
    {"max_batch_size": 32, "batch_timeout": 0},
    {"max_batch_size": 32, "batch_timeout": 0.02},
    {"max_batch_size": 32, "batch_timeout": 0.02, "api_servers": 2},
    {"enable_async": True},
]


def environment(peer: str) -> Path:
    """The folder of its programs. It is built on first use, with this environment's torch and PyG."""
    folder = ROOT / ".venv/peers" / peer
    same = [f"{name}=={version(name).split('+')[0]}" for name in ("torch", "torch-geometric")]
    wanted, stamp = [*REQUIREMENTS[peer], *same], folder / "installed"
    if not stamp.exists() or stamp.read_text().split() != wanted:
        print(f"installing {peer} in {folder}", file=sys.stderr)
        uv = [sys.executable, "-m", "uv", "--quiet"]
        subprocess.run([*uv, "venv", "--clear", "--python", PYTHONS[peer], folder], check=True)
        subprocess.run([*uv, "pip", "install", "--python", folder / "bin/python", *wanted], check=True)
        stamp.write_text("\n".join(wanted))
    return folder / "bin"


def peer_versions() -> dict[str, str]:
    return {peer: requirements[0].split("==")[1] for peer, requirements in REQUIREMENTS.items()}


def start_peers(stack: ExitStack, models: Path, *, every_setup: bool) -> list[Endpoint]:
    """By default, each set-up is timed only on the loads where it has a chance to be its server's best."""
    if every_setup:
        batches = [(4, 0.001), (8, 0.001), (16, 0.002), (32, 0.002), (32, 0.02)]
        servers = [_mlserver(models, workers, batches) for workers in (0, 1, 2)]
        servers += [_litserve(models, options) for options in LITSERVE_SETUPS]
    else:
        servers = [_mlserver(models, 0, [(8, 0.001), (32, 0.002)])]
        servers += [_mlserver(models, workers, [(16, 0.002)]) for workers in (1, 2)]
        servers += [_litserve(models, options) for options in LITSERVE_SETUPS[:3]]
    endpoints = [endpoint for server in servers for endpoint in stack.enter_context(server)]
    return (
        endpoints if every_setup else [replace(e, takes=partial(_has_a_chance, e.setup)) for e in endpoints]
    )


def _has_a_chance(setup: str, load: Load) -> bool:
    batched, typed = "max_batch_size" in setup, "typed" in setup
    parallel = "parallel_workers" in setup and "parallel_workers=0" not in setup
    if load.connections == 1:  # there is nothing to batch, or to do meanwhile
        return not (batched or parallel)
    if parallel and not batched:  # only a long pass pays for a trip to another process
        return load.workload == LARGE and not typed
    return not typed or load.workload in (IDS, PAIRS)


@contextmanager
def _mlserver(models: Path, workers: int, batches: list[tuple[int, float]]) -> Iterator[list[Endpoint]]:
    """One server, with the model once without adaptive batching, and once for each size and wait."""
    with TemporaryDirectory() as name:
        folder, http, grpc = Path(name), free_port(), free_port()
        lean = {"debug": False, "metrics_endpoint": None, "gzip_enabled": False}
        server = {"host": HOST, "http_port": http, "grpc_port": grpc, "parallel_workers": workers}
        write_json(folder / "settings.json", server | lean)
        url, rpc = f"http://{HOST}:{http}", f"http://{HOST}:{grpc}/inference.GRPCInferenceService/ModelInfer"
        endpoints = [] if workers else [Endpoint(CUSTOM, f"{url}/custom", wires.PACKED)]
        for number, (size, wait) in enumerate([(0, 0.0), *batches]):
            (folder / (model := f"model{number}")).mkdir()
            batching = {"max_batch_size": size, "max_batch_time": wait} if size else {}
            runtime = {"name": model, "implementation": "benchmarks.apps.in_mlserver.Runtime"}
            write_json(folder / model / "model-settings.json", runtime | batching)
            rest, setup = (
                f"{url}/v2/models/{model}/infer",
                _described({"parallel_workers": workers} | batching),
            )
            for packed in [True] if size else [True, False]:
                body = f"{'packed' if packed else 'typed'}, {setup}"
                endpoints.append(Endpoint(REST, rest, wires.BASE64 if packed else wires.LISTS, setup=body))
                endpoints.append(Endpoint(GRPC, rpc, wires.grpc(model, packed=packed), setup=body))
        command = [str(environment("mlserver") / "mlserver"), "start", name]
        with serving(command, f"{url}/v2/models/{model}/ready", folder, **{VARIABLE: str(models)}) as pid:
            (processes := Processes(pid)).pause()
            yield [replace(endpoint, processes=processes) for endpoint in endpoints]


@contextmanager
def _litserve(models: Path, options: Mapping[str, object]) -> Iterator[list[Endpoint]]:
    url = f"http://{HOST}:{(port := free_port())}"
    program = [str(environment("litserve") / "python"), "-m", "benchmarks.apps.in_litserve"]
    command = [*program, orjson.dumps({"port": port, **options}).decode()]
    with (
        TemporaryDirectory() as folder,
        serving(command, f"{url}/health", Path(folder), **{VARIABLE: str(models)}) as pid,
    ):
        (processes := Processes(pid)).pause()
        yield [Endpoint(LITSERVE, f"{url}/predict", wires.PACKED, processes, _described(options))]


def _described(options: Mapping[str, object]) -> str:
    return ", ".join(f"{name}={value}" for name, value in options.items()) or "no batching"
