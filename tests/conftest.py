"""Victims, real Redis and real server processes."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import pytest
import redis
import torch
from benchmarks.stack import RedisServer, free_port

import gmlaas
from gmlaas.trials.hosting import local_transport
from gmlaas.trials.pools import pool_for
from gmlaas.trials.processes import ProcessPool
from gmlaas.trials.runner import PRELOAD
from gmlaas_attacker.attacks.active import Active
from gmlaas_attacker.runs.runner import run_attack

# Test inputs are small, and servers and clients share the cores.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)

DATA = os.environ.get("GMLAAS_DATA")
for variable in [name for name in os.environ if name.startswith("GMLAAS_") and name != "GMLAAS_DATA"]:
    del os.environ[variable]

AVAILABLE = {
    "redis": shutil.which("redis-server") is not None,
    "nginx": shutil.which("nginx") is not None,
    "real_data": bool(DATA) and Path(DATA, "Cora/raw").is_dir(),
    "browser": shutil.which("chromium") is not None,
    "gpu": torch.cuda.is_available(),
}


def pytest_addoption(parser):
    parser.addoption("--install", action="store_true", help="also run the tests that build environments")
    parser.addoption("--no-skips", action="store_true", help="fail a skipped test, unless it needs a GPU")


def pytest_collection_modifyitems(config, items):
    available = AVAILABLE | {"install": config.getoption("--install")}
    for item in items:
        if {"redis_url", "store"} & {*item.fixturenames}:
            item.add_marker("redis")
        for need in available.keys() & {marker.name for marker in item.iter_markers()}:
            if not available[need]:
                item.add_marker(pytest.mark.skip(reason=f"needs {need}"))
    # Slow files first, so that parallel runs end together.
    costs = Counter()
    for item in items:
        starts_processes = bool({"cli", "start_server"} & {*item.fixturenames})
        costs[item.path] += 3 * bool(item.get_closest_marker("install")) + starts_processes
    items.sort(key=lambda item: -costs[item.path])


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips") and not item.get_closest_marker("gpu"):
        report.outcome, report.longrepr = "failed", f"skipped under --no-skips: {report.longrepr}"
    return report


def wait_for(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while True:
        try:
            if result := condition():
                return result
        except (OSError, httpx.TransportError, redis.RedisError):
            pass
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)


@pytest.fixture(name="free_port", scope="session")
def free_port_fixture():
    return free_port


@pytest.fixture(name="wait_for", scope="session")
def wait_for_fixture():
    return wait_for


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="session")
def victim(models):
    gmlaas.train(out=models / "digits", device="cpu")
    return models / "digits"


@pytest.fixture(scope="session")
def link_victim(models):
    gmlaas.train(out=models / "links", task="link", device="cpu")
    return models / "links"


@pytest.fixture(scope="session")
def graph_victim(models):
    gmlaas.train(out=models / "graphs", task="graph", epochs=10, device="cpu")
    return models / "graphs"


@pytest.fixture
def run_locally(tmp_path_factory):
    """Attack a victim through the service without a socket. Returns the run, its scores and its folder."""

    def run(victim, method, budget, settings=None, pool=None, seed=0, **policy):
        out = tmp_path_factory.mktemp("run")
        with local_transport(
            victim, **{"rate": "off", "secret": "fixed", "device": "cpu", **policy}
        ) as transport:
            data = pool_for(victim, Active(), str(pool)) if pool else None
            record = run_attack(
                transport, method=method, budget=budget, out=out, seed=seed, settings=settings, pool=data
            )
        return record, gmlaas.evaluate(out, victim), out

    return run


@pytest.fixture
def processes():
    with ProcessPool(preload=PRELOAD) as pool:
        yield pool


@pytest.fixture
def redis_url(tmp_path):
    with RedisServer(tmp_path / "redis", "--save", "") as running:
        yield running.url


@dataclass
class ServeCommand:
    """`gmlaas serve` as a user runs it. Tests check its banner, its key files and how it takes signals."""

    process: subprocess.Popen
    folder: Path
    url: str
    banner: str

    @property
    def key_file(self):
        return self.folder / ".gmlaas" / f"client-{httpx.URL(self.url).port}.key"

    @property
    def admin_key_file(self):
        return self.folder / ".gmlaas/admin.key"

    def new_key(self, **limits):
        with gmlaas.Keys(self.url, admin_key_file=self.admin_key_file) as keys:
            return keys.create(**limits)

    def client(self, key=None, **limits):
        """An HTTP client with a key of its own."""
        headers = {"Authorization": f"Bearer {key or self.new_key(**limits)}"}
        return httpx.Client(base_url=self.url, headers=headers, timeout=60)


@contextmanager
def serving(folder, *flags):
    command = [sys.executable, "-m", "gmlaas", "serve", "--port", "0", *map(str, flags)]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True, process_group=0) as process:
        try:
            banner = ""
            while not re.search("curl|revoked", banner):
                line = process.stdout.readline()
                assert line, "the server did not start"
                banner += line
            yield ServeCommand(process, folder, re.search(r"http://\S+", banner)[0], banner)
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture(scope="session")
def server(victim, link_victim, tmp_path_factory):
    """Default settings, with a node model and a link model."""
    with serving(tmp_path_factory.mktemp("server"), "--model", victim, "--model", link_victim) as running:
        yield running


@pytest.fixture
def start_server(tmp_path):
    with ExitStack() as stack:
        yield lambda *flags: stack.enter_context(serving(tmp_path, *flags))


@pytest.fixture
def cli(tmp_path):
    """Run the command line as its own process."""

    def run(*arguments, **variables):
        command = [sys.executable, "-m", "gmlaas", *map(str, arguments)]
        environment = os.environ | {name: str(value) for name, value in variables.items()}
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300
        )

    return run
