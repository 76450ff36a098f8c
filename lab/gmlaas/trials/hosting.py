"""The lab's own victims behind the full service: as a real server process, or without a socket."""

import asyncio
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson

from gmlaas_attacker.oracle import Cost
from gmlaas_server.metering.store import account_of, new_key
from gmlaas_server.service import Service
from gmlaas_server.settings import exact_settings
from gmlaas_shared.card import Usage
from gmlaas_shared.errors import GmlaasError, Throttled
from gmlaas_shared.protocol.keyfile import read_key
from gmlaas_shared.query import Answer, Query


@dataclass(frozen=True)
class Server:
    url: str
    key: str
    admin_key_file: Path


@contextmanager
def server_process(models: Sequence[Path], policy: Mapping[str, Any]) -> Iterator[Server]:
    """`gmlaas serve` on a free loopback port, with `policy` as its only settings."""
    with tempfile.TemporaryDirectory(prefix="gmlaas-") as folder:
        key_file = Path(folder, "client.key")
        chosen = {**policy, "host": "127.0.0.1", "port": 0, "state_dir": folder, "key_file": str(key_file)}
        settings = exact_settings(**chosen)
        environment = {name: value for name, value in os.environ.items() if not name.startswith("GMLAAS_")}
        for name, value in chosen.items():
            text = ",".join(value) if isinstance(value, list) else value
            environment[f"GMLAAS_{name.upper()}"] = (
                text if isinstance(text, str) else orjson.dumps(text).decode()
            )
        command = [sys.executable, "-m", "gmlaas", "serve", *(f"--model={model}" for model in models)]
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
            try:
                assert process.stdout is not None
                found = re.search(r"http://\S+", process.stdout.readline())
                if not found:
                    raise GmlaasError("the server did not start; its own message is above")
                yield Server(found[0], read_key(key_file), settings.admin_key_path)
            finally:
                process.terminate()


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
            loop.run_until_complete(service.store.close())
