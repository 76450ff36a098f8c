"""Redis and nginx on loopback, set up as `docker-compose.yml` and `deploy/nginx.conf` say."""

import re
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Self

import yaml

ROOT = Path(__file__).parents[1]
HOST = "127.0.0.1"


def free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return int(listener.getsockname()[1])


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


def compose_settings() -> list[str]:
    """The flags that the compose file gives to Redis."""
    _, *flags = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]["redis"]["command"]
    return list(flags)


class RedisServer:
    """Its folder and port stay the same, so it can be killed and started again."""

    def __init__(self, folder: Path, *flags: str) -> None:
        self.folder, self.port, self._flags = folder, free_port(), flags
        self.url = f"redis://{HOST}:{self.port}"

    def start(self, *flags: str) -> None:
        self.folder.mkdir(exist_ok=True)
        place = ["--bind", HOST, "--port", str(self.port), "--dir", str(self.folder), "--logfile", "log"]
        self.process = _started(["redis-server", *place, *self._flags, *flags], self.port)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *error: object) -> None:
        self.kill()


@contextmanager
def nginx(folder: Path, replicas: Sequence[str], certificate: Path | None = None) -> Iterator[str]:
    """Yields its URL. Only the addresses and paths differ from the shipped file; the logs go to `folder`."""
    port, site = free_port(), (ROOT / "deploy/nginx.conf").read_text()
    tls = f" ssl; ssl_certificate {certificate}; ssl_certificate_key {certificate}" if certificate else ""
    site = re.sub(r"listen \S+;", f"listen {HOST}:{port}{tls};", site).replace("/var/log/nginx/", "")
    site = re.sub(
        r"( +server [\d.:]+( .*\n))+",
        lambda found: "".join(f"server {url.removeprefix('http://')}{found[2]}" for url in replicas),
        site,
    )
    spools = "".join(
        f"{kind}_temp_path spool;" for kind in ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
    )
    folder.mkdir()
    # One process, because a root's workers would run as a user who cannot enter the folder.
    main = "daemon off; master_process off; pid pid; error_log error.log; events {}"
    (folder / "nginx.conf").write_text(f"{main}\nhttp {{ {spools}\n{site}}}")
    with _started(["nginx", "-p", str(folder), "-c", "nginx.conf", "-e", "stderr"], port) as process:
        try:
            yield f"{'https' if certificate else 'http'}://{HOST}:{port}"
        finally:
            process.terminate()


def _started(command: list[str], port: int) -> subprocess.Popen[bytes]:
    process, deadline = subprocess.Popen(command), time.monotonic() + 60
    while not is_listening(port):
        if process.poll() is not None or time.monotonic() > deadline:
            process.kill()
            raise RuntimeError(f"{command[0]} did not start")
        time.sleep(0.01)
    return process
