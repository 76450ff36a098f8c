import shutil
from contextlib import ExitStack

import pytest
import redis
from benchmarks.stack import RedisServer, compose_settings
from tests.faults.processes import Replica
from tests.faults.raw import Raw

import gmlaas


def launcher(folder):
    """Starts `gmlaas serve FLAGS`, with keywords as its variables, and kills it afterwards."""
    with ExitStack() as stack:

        def launch(*flags, **options):
            stack.callback((replica := Replica(folder, *flags, **options)).kill)
            return replica

        yield launch


@pytest.fixture
def launch(tmp_path):
    yield from launcher(tmp_path)


@pytest.fixture(scope="module")
def launch_for_module(tmp_path_factory):
    yield from launcher(tmp_path_factory.mktemp("replicas"))


@pytest.fixture
def raw():
    with ExitStack() as stack:

        def connect(server, start=b""):
            stack.enter_context((made := Raw(server, start)).socket)
            return made

        yield connect


@pytest.fixture
def store(tmp_path):
    """Redis with the compose file's settings."""
    with RedisServer(tmp_path / "redis", *compose_settings()) as running:
        yield running


@pytest.fixture
def direct(store):
    """A client of that Redis."""
    with redis.from_url(store.url) as client:
        yield client


@pytest.fixture(scope="session")
def defended(victim, tmp_path_factory):
    """The victim, with decoy fitted."""
    folder = shutil.copytree(victim, tmp_path_factory.mktemp("defended") / victim.name)
    gmlaas.defend(folder, "decoy", seed=0, device="cpu")
    return folder
