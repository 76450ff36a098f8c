"""The servers that check a key and count every query in Redis: gmlaas, and the textbook one."""

import secrets
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import psutil

from benchmarks.apps.answering import VARIABLE
from benchmarks.endpoints import Endpoint
from benchmarks.processes import Processes, serving
from benchmarks.stack import HOST, RedisServer, free_port
from benchmarks.wires import BINARY, JSON
from benchmarks.workloads import IDS, SMALL
from gmlaas.hosting import server_process

GMLAAS, DURABLE, IMPORTED = "gmlaas", "gmlaas, compose file's Redis", "gmlaas, imported model"
TEXTBOOK = "textbook FastAPI"
# Checked and charged on every request, but too high to refuse one.
LIMITS = {"rate": f"{10**9}/s", "budget": 10**13}


@contextmanager
def gmlaas_server(
    name: str, models: Sequence[Path], redis: RedisServer, **policy: object
) -> Iterator[tuple[Endpoint, Processes]]:
    """Its binary endpoint, for models named after their tasks, and its processes without Redis."""
    others = psutil.Process().children()
    with server_process(models, {**LIMITS, "redis": redis.url, "device": "cpu", **policy}) as server:
        own = [child.pid for child in psutil.Process().children() if child not in others]
        url, usage = f"{server.url}/v2/models/{{task}}/infer", f"{server.url}/v1/usage"
        processes = Processes(*own, redis.process.pid)
        yield Endpoint(name, url, BINARY, processes, key=server.key, usage_url=usage), Processes(*own)


@contextmanager
def textbook_server(models: Path, redis: RedisServer) -> Iterator[Endpoint]:
    key, url = secrets.token_urlsafe(), f"http://{HOST}:{(port := free_port())}"
    command = [sys.executable, "-m", "uvicorn", "--factory", "benchmarks.apps.textbook:create_app"]
    command += [f"--host={HOST}", f"--port={port}", "--log-level=warning"]
    variables = {VARIABLE: str(models), "API_KEY": key, "REDIS_URL": redis.url}
    with serving(command, f"{url}/docs", models.parent, **variables) as pid:
        yield Endpoint(
            TEXTBOOK,
            f"{url}/predict",
            JSON,
            Processes(pid, redis.process.pid),
            key=key,
            usage_url=f"{url}/usage",
            takes=lambda load: load.workload in (SMALL, IDS),  # it would take minutes on large subgraphs
        )
