"""What commit 6fb5bc1 stored, and what it said of each thing then. `make.py` made both."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
from benchmarks.stack import RedisServer


@pytest.fixture
def stored(tmp_path):
    with tarfile.open(Path(__file__).with_name("stored.tar.gz")) as archive:
        archive.extractall(tmp_path / "stored", filter="data")
    return tmp_path / "stored"


@pytest.fixture
def expected(stored):
    return json.loads((stored / "expected.json").read_text())


@pytest.fixture
def old_redis(stored, tmp_path):
    (tmp_path / "redis").mkdir()
    shutil.copy(stored / "dump.rdb", tmp_path / "redis")
    with RedisServer(tmp_path / "redis", "--save", "") as running:
        yield running.url
