"""The servers that check a key and count every query in Redis: gmlaas, and the textbook one."""

import secrets
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.apps.answering import VARIABLE
from benchmarks.endpoints import Endpoint
from benchmarks.processes import Processes, serving
from benchmarks.stack import HOST, RedisServer, free_port
from benchmarks.victims import CACHE
from benchmarks.wires import BINARY, JSON
from benchmarks.workloads import IDS, SMALL
from gmlaas.trials.hosting import server_process
from gmlaas.trials.processes import ProcessPool

GMLAAS, DURABLE, IMPORTED = "gmlaas", "gmlaas, compose file's Redis", "gmlaas, imported model"
TEXTBOOK = "textbook FastAPI"
# Checked and charged on every request, but too high to refuse one.
LIMITS = {"rate": f"{10**9}/s", "budget": 10**13}


@contextmanager
def gmlaas_server(
    name: str, models: Sequence[Path], *redis_flags: str, **policy: object
) -> Iterator[Endpoint]:
    """Its binary endpoint, for models named after their tasks. It has a Redis to itself."""
    with (
        _redis(*redis_flags) as redis,
        ProcessPool() as pool,
        server_process(pool, models, {**LIMITS, "redis": redis.url, "device": "cpu", **policy}) as server,
    ):
        both = Processes(server.pid, redis.process.pid)
        url, usage = f"{server.url}/v2/models/{{task}}/infer", f"{server.url}/v1/usage"
        yield Endpoint(name, url, BINARY, both, key=server.key, usage_url=usage)


@contextmanager
def textbook_server(models: Path) -> Iterator[Endpoint]:
    key, url = secrets.token_urlsafe(), f"http://{HOST}:{(port := free_port())}"
    command = [sys.executable, "-m", "uvicorn", "--factory", "benchmarks.apps.textbook:create_app"]
    command += [f"--host={HOST}", f"--port={port}", "--log-level=warning"]
    variables = {VARIABLE: str(models), "API_KEY": key}
    with (
        _redis() as redis,
        serving(command, f"{url}/docs", models.parent, REDIS_URL=redis.url, **variables) as pid,
    ):
        yield Endpoint(
            TEXTBOOK,
            f"{url}/predict",
            JSON,
            Processes(pid, redis.process.pid),
            key=key,
            usage_url=f"{url}/usage",
            takes=lambda load: load.workload in (SMALL, IDS),  # it would take minutes on large subgraphs
        )


@contextmanager
def _redis(*flags: str) -> Iterator[RedisServer]:
    # The system's temporary folder may be in memory, where an fsync costs nothing.
    with TemporaryDirectory(dir=CACHE) as folder, RedisServer(Path(folder), *flags) as redis:
        yield redis
