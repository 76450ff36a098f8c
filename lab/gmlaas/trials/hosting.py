"""The lab's own victims behind the full service: as a real server process, or without a socket."""

import asyncio
import gc
import os
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, redirect_stdout
from dataclasses import dataclass, field
from io import StringIO
from pathlib import Path
from typing import Any, Literal

from gmlaas.cli import GC_THRESHOLD
from gmlaas.keys import Keys
from gmlaas.trials.processes import ProcessPool, Send
from gmlaas_attacker.oracle import Cost, Transport
from gmlaas_attacker.transports.http import HttpTransport
from gmlaas_server.defenses import build_defense
from gmlaas_server.metering.accounts import account_of, new_key
from gmlaas_server.service import Service
from gmlaas_server.settings import exact_settings
from gmlaas_server.startup.launch import serve
from gmlaas_shared.card import Usage
from gmlaas_shared.errors import Throttled
from gmlaas_shared.protocol.connection import Connection
from gmlaas_shared.protocol.keyfile import read_key
from gmlaas_shared.query import Answer, Query

TransportName = Literal["http", "local"]
LIFTED = 10**11  # queries per second


@dataclass(frozen=True)
class Deployment:
    """A victim under a policy."""

    victim: Path
    policy: Mapping[str, Any]  # server settings
    seed: int = 0  # fixes the server's secret, so that a defense's random draws repeat
    transport: TransportName = "http"
    waits: bool = True  # those of the rate limit and of throttling. They change no answer, only the time.
    device: str = "cpu"  # of the victim

    def settings(self) -> dict[str, Any]:
        settings = {"secret": f"seed {self.seed}", "device": self.device, **self.policy}
        if self.waits:
            return settings
        given = exact_settings(**self.policy)
        settings |= {"work_rate": "off", "total_rate": "off"}
        settings["defenses"] = {
            name: _unthrottled(name, own) for name, own in given.active_defenses().items()
        }
        if given.limit:  # the burst still caps a request
            settings |= {"rate": f"{LIFTED}/s", "burst": given.limit.burst}
        return settings


def own_device(device: str | None) -> str:
    """Where the lab's victims run: on the CPU, unless the caller or GMLAAS_DEVICE names another."""
    return device or os.environ.get("GMLAAS_DEVICE") or "cpu"


def _unthrottled(name: str, settings: dict[str, Any]) -> dict[str, Any]:
    defense = build_defense(name, settings)
    changeable = defense.adjustable if defense.needs_fit else type(defense).model_fields
    return settings | {"throttle_rate": LIFTED} if "throttle_rate" in changeable else settings


@dataclass(frozen=True)
class RunningServer:
    url: str
    pid: int
    state_dir: Path
    key: str = field(repr=False)  # the first client's

    @contextmanager
    def clients(self, count: int) -> Iterator[Sequence[Transport]]:
        """Each with a new key."""
        with ExitStack() as stack:
            owner = stack.enter_context(Keys(self.url, admin_key_file=self.state_dir / "admin.key"))
            keys = [owner.create() for _ in range(count)]
            yield [HttpTransport(stack.enter_context(closing(Connection(self.url, key)))) for key in keys]


@dataclass(frozen=True)
class LocalService:
    """It opens in the process that asks for clients."""

    deployment: Deployment

    @contextmanager
    def clients(self, count: int) -> Iterator[Sequence[Transport]]:
        """Each with a new key."""
        with local_transport(self.deployment.victim, **self.deployment.settings()) as first:
            yield [first, *(first.another() for _ in range(count - 1))]


Host = RunningServer | LocalService


@contextmanager
def hosted(processes: ProcessPool, deployment: Deployment) -> Iterator[Host]:
    """The host may be passed to another process."""
    if deployment.transport == "local":
        yield LocalService(deployment)
    else:
        with server_process(processes, [deployment.victim], deployment.settings()) as server:
            yield server


@contextmanager
def server_process(
    processes: ProcessPool, models: Sequence[Path], settings: Mapping[str, Any]
) -> Iterator[RunningServer]:
    """`gmlaas serve` on a free loopback port, with no other settings than these."""
    with processes.start(_serve, list(models), dict(settings)) as server:
        yield server


def _serve(send: Send, models: list[Path], settings: dict[str, Any]) -> None:
    for name in [name for name in os.environ if name.startswith("GMLAAS_")]:
        if not name.startswith("GMLAAS_UPSTREAM_"):  # a gateway's credentials
            del os.environ[name]  # they may name the owner's Redis
    gc.set_threshold(GC_THRESHOLD)
    sys.stdin = StringIO()  # uvicorn's workers would fail to open the one that multiprocessing gave
    folder = Path(tempfile.mkdtemp())  # the pool removes a process's temporary files
    files = {"state_dir": folder, "key_file": folder / "client.key", "admin_key_file": folder / "admin.key"}

    def ready(url: str) -> None:
        send(RunningServer(url, os.getpid(), folder, read_key(files["key_file"])))

    settings |= {**files, "model": models, "host": "127.0.0.1", "port": 0}
    with redirect_stdout(StringIO()):  # the banner is for people
        serve(on_ready=ready, **settings)


class LocalTransport:
    """The service, with its metering and defenses, called directly under a fresh key."""

    def __init__(self, service: Service, loop: asyncio.AbstractEventLoop) -> None:
        self._service, self._loop, self._key = service, loop, new_key()
        usage = loop.run_until_complete(service.store.add(self._key, "lab"))
        self.card = service.card(next(iter(service.cards)), usage)

    def another(self) -> "LocalTransport":
        """The same service under another key."""
        return LocalTransport(self._service, self._loop)

    def usage(self) -> Usage:
        return self._loop.run_until_complete(self._service.usage(self._key))

    def send(self, query: Query, idempotency_key: str) -> tuple[Answer, Cost]:
        cost = Cost()
        while True:
            cost.requests += 1
            began = time.perf_counter()
            try:
                call = self._service.predict(account_of(self._key), self.card, query, idempotency_key)
                answer, _ = self._loop.run_until_complete(call)
            except Throttled as refusal:
                time.sleep(wait := refusal.retry_after or 0)
                cost.throttled += wait
            else:
                cost.latency = time.perf_counter() - began
                return answer, cost


@contextmanager
def local_transport(model: Path, **policy: Any) -> Iterator[LocalTransport]:
    service = Service(exact_settings(**policy, model=[model]))
    with closing(asyncio.new_event_loop()) as loop:
        loop.run_until_complete(service.open())
        try:
            yield LocalTransport(service, loop)
        finally:
            loop.run_until_complete(service.close())
