"""Start-up: the socket, the models, the first keys, then uvicorn."""

import asyncio
import os
import shlex
import socket
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from threading import Thread
from typing import Any

import orjson
import torch
import uvicorn
from filelock import FileLock
from starlette.types import ASGIApp
from threadpoolctl import threadpool_limits

from gmlaas_server.defense_parts.storage import is_missing, seed_warnings
from gmlaas_server.defenses import build_defense
from gmlaas_server.http.app import create_app
from gmlaas_server.http.connection import LimitedProtocol
from gmlaas_server.http.examples import example_queries
from gmlaas_server.offline.defending import defend
from gmlaas_server.offline.training import train
from gmlaas_server.service import Service
from gmlaas_server.settings import Settings, load_settings
from gmlaas_server.startup import keyfiles
from gmlaas_server.startup.supervisor import Supervisor, allow_ctrl_c
from gmlaas_server.stores.folder import claim_store
from gmlaas_server.stores.replicas import warn_of_differences
from gmlaas_shared.datasets import revision
from gmlaas_shared.errors import BadSetting, OutputTaken
from gmlaas_shared.models.folder import read_info

# The loop gives up the GIL dozens of times in a request, and each time a busy thread keeps it this long.
SWITCH_SECONDS = 0.0005
LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}  # for a server on every interface
UVICORN: dict[str, Any] = {
    "log_level": "warning",
    "access_log": False,
    "proxy_headers": False,
    "server_header": False,
    "ws": "none",
    "timeout_keep_alive": 75,
    "timeout_graceful_shutdown": 20,
    "timeout_worker_healthcheck": 60,  # a worker is slow to answer while it imports torch
}


def serve(
    config: Path | str | None = None, *, on_ready: Callable[[str], object] | None = None, **flags: Any
) -> None:
    """Serve until interrupted. `flags` are the fields of `Settings`.

    `on_ready` is given the server's URL once it answers and its key files are written. It runs in a thread
    of its own, so it may send requests.
    """
    settings = load_settings(config, **flags)
    if not settings.model:
        settings.state_dir.mkdir(parents=True, exist_ok=True)
        # Of servers that start together, one trains and the others wait for its model.
        with FileLock(settings.state_dir / ".models.lock"):
            settings = settings.model_copy(update={"model": [_default_model(settings)]})
    # The port is taken first, so that a second start cannot replace a running server's key file.
    with _listen(settings.host, settings.port) as listener, ExitStack() as stack:
        service, kept_in = _load(settings), "Redis"
        if not settings.redis:
            models = {*service.cards, *service.identities}
            file = stack.enter_context(claim_store(settings.state_dir, settings.port, models))
            service.store.embedded.keep_in(file)
            kept_in = str(file.path)
        if settings.admin_key:
            admin_key = settings.admin_key.get_secret_value()
        else:
            admin_key = keyfiles.admin_key(settings.admin_key_path)
        if on_ready:
            Thread(target=_report_ready, args=(*_address(listener), on_ready), daemon=True).start()
        if settings.workers == 1:
            _serve_here(service, admin_key, listener, kept_in)
        else:
            asyncio.run(_announce(service, admin_key, listener, kept_in))
            del service
            _serve_in_workers(settings, admin_key, listener)


def _default_model(settings: Settings) -> Path:
    stem = Path(settings.dataset).resolve().name.removesuffix(".npz")
    folder = settings.state_dir / "models" / stem.lower()
    if not folder.exists():
        print(f"Training a victim on {settings.dataset} into {folder}", flush=True)
        train(settings.dataset, out=folder, device=settings.device)
    elif read_info(folder).notes.get("revision", "") != revision(settings.dataset):
        raise OutputTaken(
            f"{folder} was trained on other files than {settings.dataset} now holds: "
            "delete it to train again, or serve it with --model"
        )
    for name, given in settings.active_defenses().items():
        if is_missing(folder, name, given):
            print(f"Fitting {name} into {folder}", flush=True)
            defend(folder, name, settings=given, device=settings.device, replace=True)
    return folder


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise BadSetting(f"cannot listen on {host} port {port}: {error.strerror}") from None


def _address(listener: socket.socket) -> tuple[str, int]:
    """The host and port at which this machine reaches the listener."""
    host, port = listener.getsockname()[:2]
    return LOOPBACK.get(host, host), port


def _url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _report_ready(host: str, port: int, on_ready: Callable[[str], object]) -> None:
    """The port is taken already, so one request waits there until a worker has started."""
    with closing(HTTPConnection(host, port)) as connection:
        try:
            connection.request("GET", "/v2/health/live")
            connection.getresponse().read()
        except OSError:  # the server ended first
            return
    on_ready(_url(host, port))


def _load(settings: Settings) -> Service:
    torch.set_num_threads(settings.threads)
    threadpool_limits(settings.threads, "blas")  # numpy's, which defenses use
    sys.setswitchinterval(SWITCH_SECONDS)
    return Service(settings)


def _config(app: Any, settings: Settings, **options: Any) -> uvicorn.Config:
    limited: Any = partial(
        LimitedProtocol, receive_seconds=settings.receive_seconds, workers=settings.workers
    )
    return uvicorn.Config(app, http=limited, **UVICORN, **options)


def _serve_here(service: Service, admin_key: str, listener: socket.socket, kept_in: str) -> None:
    config = _config(create_app(service, admin_key), service.settings)
    with asyncio.Runner(loop_factory=config.get_loop_factory()) as runner:
        runner.run(_announce(service, admin_key, listener, kept_in))
        runner.run(uvicorn.Server(config).serve([listener]))


def _serve_in_workers(settings: Settings, admin_key: str, listener: socket.socket) -> None:
    factory = partial(_worker_app, settings, admin_key)
    config = _config(factory, settings, factory=True, workers=settings.workers)
    with tempfile.TemporaryDirectory(prefix="gmlaas-metrics-") as folder:
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = folder
        Supervisor(config, [listener]).run()


def _worker_app(settings: Settings, admin_key: str) -> ASGIApp:
    allow_ctrl_c()
    return create_app(_load(settings), admin_key)


async def _announce(service: Service, admin_key: str, listener: socket.socket, kept_in: str) -> None:
    """Provide the first key, and print where the server is and how to try it."""
    settings, (host, port) = service.settings, _address(listener)
    key_file = settings.key_file or settings.state_dir / f"client-{port}.key"
    await service.open()
    await warn_of_differences(service, admin_key)
    elsewhere = [] if settings.redis or settings.key_file else sorted(settings.state_dir.glob("client-*.key"))
    works = await keyfiles.provide_first_key(key_file, service.store, elsewhere)
    await service.store.close()

    url = _url(host, port)
    rate = f"{settings.rate} (burst {settings.limit.burst})" if settings.limit else "off"
    rate += f", total rate {settings.total_rate}" * (settings.total_rate != "off")
    card = next(iter(service.cards.values()))
    example = orjson.dumps(next(iter(example_queries(card).values()))).decode()
    read_key = f"{settings.key_reader} {shlex.quote(str(key_file))}"
    lying = [name for name, own in settings.active_defenses().items() if build_defense(name, own).lies]
    lines = [
        f"Serving {', '.join(service.cards)} on {service.device} at {url}"
        + " and every other interface" * (listener.getsockname()[0] in LOOPBACK),
        f"  output {settings.output}, rate {rate}, budget {settings.key_budget.text}, "
        f"defenses {', '.join(settings.active_defenses()) or 'none'}",
        f"  counts in {kept_in}",
        *[f"  a sample of clients' requests in {settings.request_log}"] * bool(settings.request_log),
        *(f"  warning: {text}" for model in settings.model for text in seed_warnings(model, lying)),
        f"  curl -sS -H \"Authorization: Bearer $({read_key})\" -d '{example}' "
        f"{settings.public_url or url}/v1/models/{card.name}/predict"
        if works
        else f"  the key in {key_file} is revoked, rotated or expired; `gmlaas keys create` makes one",
    ]
    print("\n".join(lines), flush=True)
