"""Ctrl-C ends a command with 130, and leaves no traceback, process or half-written folder."""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial

import psutil
import pytest
from tests.faults.processes import Command

from gmlaas_server.offline import defending, training

STUDY = "[[grid]]\nvictim.epochs = 1\nattack.method = 'trident'\nseed = [0, 1, 2]\nbudget = 100_000_000"


def interrupt(*arguments):
    signal.raise_signal(signal.SIGINT)
    time.sleep(600)


def swallow(*arguments):
    with suppress(KeyboardInterrupt):
        interrupt()
    time.sleep(600)


def convert(*arguments):
    try:
        interrupt()
    except KeyboardInterrupt:
        raise ImportError("initialization failed") from None


def in_destructor(*arguments):
    type("Doomed", (), {"__del__": interrupt})()
    time.sleep(600)


def twice(*arguments):
    try:
        interrupt()
    finally:
        signal.raise_signal(signal.SIGINT)
        print("cleaned up", flush=True)


def working_with(work):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    training.measure = defending.write_defense = work


@pytest.mark.parametrize("work", [interrupt, swallow, convert, in_destructor, twice])
def test_whatever_a_library_does_with_it(tmp_path, work):
    command = Command(tmp_path, "train", "--out", "models/new", prepare=partial(working_with, work))
    assert command.wait() == 130 and command.log == "cleaned up\n" * (work is twice)
    assert list(tmp_path.iterdir()) == [tmp_path / "0.log"]


def test_defend_leaves_the_model_as_it_was(victim, tmp_path):
    model = shutil.copytree(victim, tmp_path / "digits", ignore=shutil.ignore_patterns("defenses"))
    before, flags = sorted(model.rglob("*")), ["--defense=grad2", "--set=steps=1"]
    command = Command(tmp_path, "defend", model, *flags, prepare=partial(working_with, interrupt))
    assert command.wait() == 130 and command.log == "" and sorted(model.rglob("*")) == before


def test_inside_generated_code(tmp_path):
    (tmp_path / "command.py").write_text(
        "import signal\nfrom gmlaas import interrupts\nsignal.signal(2, signal.default_int_handler)\n"
        "with interrupts.handled(): exec('signal.raise_signal(2)')"
    )
    assert subprocess.run([sys.executable, "-m", "command"], cwd=tmp_path).returncode == 130


@pytest.fixture
def stopped(tmp_path, wait_for):
    """Run a command, and interrupt it once `ready(process)`. Gives its exit code and the files left."""

    def run(arguments, ready):
        (temporary := tmp_path / "tmp").mkdir()
        with psutil.Popen(
            [sys.executable, "-m", "gmlaas", *arguments.split()],
            cwd=tmp_path,
            env=os.environ | {"TMPDIR": str(temporary)},
            stderr=subprocess.PIPE,
            text=True,
            process_group=0,
            preexec_fn=partial(signal.signal, signal.SIGINT, signal.SIG_DFL),
        ) as process:
            try:
                wait_for(lambda: ready(process))
                family = process.children(recursive=True)
                os.killpg(process.pid, signal.SIGINT)  # as a terminal does
                _, errors = process.communicate(timeout=60)  # which also waits for all who share its stderr
            finally:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        assert "Traceback" not in errors and "error" not in errors.lower(), errors
        wait_for(lambda: not any(map(is_running, family)), seconds=5)
        assert not list(temporary.glob("gmlaas-*")) and not list(tmp_path.rglob("*.partial"))
        return process.returncode, {path.name for path in tmp_path.iterdir()} - {"tmp"}

    return run


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def has_loaded(library, process):
    return any(library in each.path for each in process.memory_maps())


def has_server(process):
    with suppress(psutil.Error):
        sockets = [
            each for child in process.children(recursive=True) for each in child.net_connections("tcp")
        ]
        return any(each.status == psutil.CONN_LISTEN for each in sockets)
    return False


@pytest.mark.parametrize("library", ["pydantic_core", "libtorch_python"])
def test_while_it_loads(stopped, library):
    assert stopped("train --out new", partial(has_loaded, library)) == (130, set())


def test_a_demo_whose_children_are_still_loading(stopped):
    def children_are_loading(process):
        return any(has_loaded("libtorch_python", child) for child in process.children())

    assert stopped("demo --out new/demo", children_are_loading) == (130, set())


def test_an_experiment_with_its_servers(stopped, tmp_path):
    (tmp_path / "study.toml").write_text(STUDY)
    left = stopped("experiment study.toml --out out --jobs 2", has_server)
    assert left == (130, {"study.toml", "out"})
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"cache", "study.json"}  # to continue from
