"""Real `gmlaas` processes, forked from one that has already imported torch, which saves seconds on each."""

import multiprocessing
import os
import re
import signal
import sys
import time
from contextlib import suppress
from multiprocessing import forkserver
from unittest.mock import patch

import httpx

from gmlaas.cli import main

# Not multiprocessing's one shared server, whose imports and variables are those of its first user.
FORKS = forkserver.ForkServer()
FORKS.set_forkserver_preload(
    ["gmlaas_server.startup.launch", "gmlaas.cli", "httpx", "pytest", "sklearn.datasets", "torch._dynamo"]
)
ADMIN_KEY = "gmladmin_of-the-fault-tests"


def _run(folder, log, arguments, variables, prepare):
    os.setpgid(0, 0)
    os.chdir(folder)
    os.environ.update(variables)
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    if prepare:
        prepare()
    # uvicorn's workers could not open the stand-in that multiprocessing gives as standard input.
    sys.argv, sys.stdin = ["gmlaas", *arguments], None
    main()


class Command:
    """`gmlaas ARGUMENTS` in `folder`. `prepare`, a module's function, runs first in the new process."""

    def __init__(self, folder, *arguments, prepare=None, **variables):
        self.folder, self._log = folder, folder / f"{len(list(folder.glob('*.log')))}.log"
        self._log.touch()
        variables = {"GMLAAS_ADMIN_KEY": ADMIN_KEY} | {name: str(value) for name, value in variables.items()}
        job = folder, self._log, list(map(str, arguments)), variables, prepare
        self.process = multiprocessing.get_context("forkserver").Process(target=_run, args=job)
        with patch.object(forkserver, "connect_to_new_process", FORKS.connect_to_new_process):
            self.process.start()

    @property
    def log(self):
        """Its standard output and error so far."""
        return self._log.read_text(errors="replace")

    def wait(self):
        self.process.join(90)
        assert self.process.exitcode is not None, f"it did not end: {self.log}"
        return self.process.exitcode

    def signal(self, number):
        os.kill(self.process.pid, number)

    def kill(self):
        """With its workers."""
        if self.process.is_alive():
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.kill()
        self.wait()


class Replica(Command):
    def __init__(self, folder, *flags, **options):
        super().__init__(folder, "serve", "--port", 0, "--device", "cpu", *flags, **options)
        deadline = time.monotonic() + 90
        while not (found := re.search(r"^Serving .*(http://\S+)", self.log, re.MULTILINE)):
            if not self.process.is_alive() or time.monotonic() > deadline:
                self.kill()
                raise AssertionError(f"the server did not start: {self.log}")
            time.sleep(0.02)
        self.url, self.port = found[1], httpx.URL(found[1]).port
        self.admin = Caller(self.url, ADMIN_KEY)

    def new_key(self, **limits):
        return self.admin.post("/admin/keys", json=limits).raise_for_status().json()["key"]

    def client(self, key=None, **limits):
        """An HTTP client, by default with a key of its own."""
        return Caller(self.url, key or self.new_key(**limits))


class Caller(httpx.Client):
    def __init__(self, url, key):
        headers = {"Authorization": f"Bearer {key}"}
        super().__init__(base_url=url, headers=headers, timeout=90, verify=False, trust_env=False)
        self.key = key

    def ask(self, nodes, retry=None):
        """About node ids of the digits model, with `retry` as the Idempotency-Key."""
        headers = {} if retry is None else {"Idempotency-Key": str(retry)}
        return self.post("/v1/models/digits/predict", json={"nodes": list(nodes)}, headers=headers)

    def spent(self):
        return self.get("/v1/usage").raise_for_status().json()["queries"]
