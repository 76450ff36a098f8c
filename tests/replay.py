"""Compose services without a Docker engine: each image is a folder with a virtual environment of its own.

Dockerfiles and compose's resolved configuration are read, never restated. Container paths are moved into
that folder, volumes are links, and host names become loopback addresses. Users, read-only mounts and
network boundaries are not enforced.
"""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path

from tests.environments import CHECKOUT, new_environment, run

# Every path inside an image or a mount must start with one of these, or it would be the host's own.
CONTAINER_PATH = re.compile(r"(?<![\w./:])/(?=(src|lab|state|keys|data|tmp)\b)")


def instructions(dockerfile):
    """A Dockerfile as (keyword, rest) pairs."""
    text = re.sub(r"(?m)^\s*#.*\n", "", (CHECKOUT / dockerfile).read_text()).replace("\\\n", " ")
    return [tuple(line.split(maxsplit=1)) for line in text.splitlines() if line.strip()]


def in_context(path):
    """Whether .dockerignore lets a file through: the last pattern to match it or a parent decides."""
    included = True
    for line in (CHECKOUT / ".dockerignore").read_text().splitlines():
        if line and not line.startswith("#"):
            pattern = re.escape(line.lstrip("!")).replace(r"\*\*/", "(.+/)?").replace(r"\*", "[^/]*")
            if re.fullmatch(f"{pattern}(/.+)?", path):
                included = line.startswith("!")
    return included


class Image:
    """An empty one stands for a pulled image, whose programs are the host's."""

    def __init__(self, root):
        self.root, self.workdir = root, root
        self.host, self.variables = dict(os.environ), {}
        self.entrypoint, self.command, self.health = [], [], None
        (root / "tmp").mkdir()

    def moved(self, text):
        return CONTAINER_PATH.sub(f"{self.root}/", text)

    def path(self, inside):
        return self.root / inside.lstrip("/") if inside.startswith("/") else self.workdir / inside

    def build(self, dockerfile):
        arguments = {}
        for keyword, rest in instructions(dockerfile):
            match keyword:
                case "FROM":
                    self.host = new_environment(self.root / "venv")
                case "ARG":
                    arguments |= _assignments(rest)
                case "ENV":
                    self.variables |= _assignments(self.moved(rest))
                case "WORKDIR":
                    self.workdir = self.path(rest)
                    self.workdir.mkdir(parents=True, exist_ok=True)
                case "COPY":
                    self._copy(*shlex.split(rest))
                case "RUN":
                    variables = self.host | arguments | self.variables
                    run(self.moved(rest), shell=True, cwd=self.workdir, env=variables)
                case "ENTRYPOINT":
                    self.entrypoint = json.loads(rest)
                case "CMD":
                    self.command = json.loads(rest)
                case "HEALTHCHECK":
                    self.health = None if rest == "NONE" else json.loads(rest.partition("CMD")[2])
                case _:
                    assert keyword in ("USER", "EXPOSE"), f"the replay does not know {keyword}"
        return self

    def _copy(self, *paths):
        *sources, target = paths
        for source in (CHECKOUT / name for name in sources):
            base, files = (source, source.rglob("*")) if source.is_dir() else (source.parent, [source])
            files = [f for f in files if f.is_file() and in_context(f.relative_to(CHECKOUT).as_posix())]
            assert files, f"{source} is not in the build context"
            for file in files:
                copy = self.path(target) / file.relative_to(base)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(file, copy)


class Container:
    """A service of compose's configuration. `addresses` says where each `name:port` really is."""

    def __init__(self, image, service, volumes, addresses):
        self.image, self.service = image, service
        self.variables = image.host | image.variables
        for name, value in service.get("environment", {}).items():
            for inside, outside in addresses.items():
                value = value.replace(inside, outside)
            self.variables[name] = image.moved(value)
        for port in service.get("ports", []):
            # With no network namespace to forward from, the server takes the published port itself.
            assert self.variables["GMLAAS_PORT"] == str(port["target"])
            self.variables["GMLAAS_PORT"] = port["published"]
        for mount in service["volumes"]:
            source = volumes / mount["source"] if mount["type"] == "volume" else Path(mount["source"])
            source.mkdir(parents=True, exist_ok=True)
            if not (target := image.path(mount["target"])).is_symlink():
                if target.exists():
                    target.rmdir()
                target.symlink_to(source)
        self.options = {"cwd": image.workdir, "env": self.variables}

    def command(self, *arguments):
        """As for `docker compose run`: arguments replace the command, and a new entrypoint drops CMD."""
        entrypoint = self.service["entrypoint"]
        command = arguments or self.service["command"] or ([] if entrypoint else self.image.command)
        return [self.image.moved(word) for word in (*(entrypoint or self.image.entrypoint), *command)]

    def run(self, *arguments):
        return run(self.command(*arguments), **self.options)

    def attempt(self, command):
        return subprocess.run(command, capture_output=True, text=True, timeout=120, **self.options)

    @contextmanager
    def started(self, *extra):
        """The running process, with `extra` after its command. It ends as in a crash."""
        with subprocess.Popen(
            [*self.command(), *extra], stdout=subprocess.PIPE, text=True, process_group=0, **self.options
        ) as process:
            try:
                yield process
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)


def _assignments(text):
    return dict(word.split("=", 1) for word in shlex.split(text))
