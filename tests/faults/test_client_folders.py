"""A damaged run folder is named as such by `evaluate` and by `--resume`, which then asks nothing."""

import json
import shutil
import sqlite3
import subprocess
from contextlib import closing

import pytest

import gmlaas
from gmlaas.trials.hosting import local_transport
from gmlaas_attacker.runs.folder import checkpoints, read_run
from gmlaas_attacker.runs.runner import run_attack
from gmlaas_shared.errors import BadFolder
from gmlaas_shared.models.folder import read_info

PLAN = {"method": "random-graph", "budget": 72}
FIRST = "checkpoints/000000012"


@pytest.fixture(scope="module")
def transport(victim):
    with local_transport(victim, output="probs", rate="off") as running:
        yield running


@pytest.fixture(scope="module")
def runs(transport, tmp_path_factory):
    """One run as Ctrl-C, `kill -9` and its end leave it."""
    folder = tmp_path_factory.mktemp("runs")

    def stop(spent, allowed, notes):
        if spent == 48:
            # Not from this process, which would lose its lock by closing the journal's file.
            subprocess.run(["cp", "-r", folder / "interrupted", folder / "killed"], check=True)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_attack(transport, **PLAN, out=folder / "interrupted", progress=stop)
    run_attack(
        transport, **PLAN, out=shutil.copytree(folder / "interrupted", folder / "finished"), resume=True
    )
    return folder


@pytest.fixture
def refused(runs, transport, victim, tmp_path):
    def check(state, damage, cause):
        shutil.rmtree(out := tmp_path / "run", ignore_errors=True)
        damage(shutil.copytree(runs / state, out))
        before = transport.usage()
        for use in (
            lambda: run_attack(transport, **PLAN, out=out, resume=True),
            lambda: gmlaas.evaluate(out, victim),
        ):
            with pytest.raises(BadFolder, match=f"run is a corrupt run folder: .*{cause}"):
                use()
        assert transport.usage() == before

    return check


def truncate(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 4])


def alter(file):
    """One digit, so that JSON stays valid."""
    before, one, after = file.read_bytes().rpartition(b"1")
    assert one
    file.write_bytes(before + b"2" + after)


def execute(sql):
    def damage(run):
        with closing(sqlite3.connect(run / "journal.sqlite", isolation_level=None)) as db:
            db.execute(sql)

    return damage


DAMAGES = {"truncated": truncate, "emptied": lambda f: f.write_bytes(b""), "removed": lambda f: f.unlink()}
MODEL = ["model.json", "weights.safetensors"]
ALWAYS = ["run.json", *(f"{FIRST}/{name}" for name in MODEL)]
AT_REST = [*ALWAYS, "journal.sqlite", *(f"surrogate/{name}" for name in MODEL)]


@pytest.mark.parametrize("damage", [*DAMAGES.values(), alter], ids=[*DAMAGES, "altered"])
@pytest.mark.parametrize("state", ["finished", "interrupted", "killed"])
def test_each_file(refused, state, damage):
    for name in ALWAYS if state == "killed" else AT_REST:
        refused(state, lambda run, name=name: damage(run / name), name)


@pytest.mark.parametrize("damage", DAMAGES.values(), ids=DAMAGES)
def test_the_journal_of_a_killed_run(refused, damage):
    refused("killed", lambda run: damage(run / "journal.sqlite"), "journal.sqlite")


@pytest.mark.parametrize(
    ("sql", "cause"),
    [
        ("UPDATE requests SET labels = zeroblob(96) WHERE number = 1", "request 1 .* checksum"),
        ("UPDATE requests SET probs = substr(probs, 9) WHERE number = 2", "request 2 .* checksum"),
        ("UPDATE requests SET labels = NULL, checksum = NULL WHERE number = 3", "request 3 .* checksum"),
        ("UPDATE requests SET latency = 'soon'", "request 0 .* checksum"),
        ("DELETE FROM requests WHERE number = 1", "request 1 is missing"),
        ("DELETE FROM requests WHERE number > 1", "24 of the 36 answers"),
        ("DROP TABLE requests", "no such table"),
    ],
)
def test_journal_rows(refused, sql, cause):
    refused("killed", execute(sql), cause)
    refused("interrupted", execute(sql), "journal.sqlite")


def test_checkpoints_that_are_lost_or_added(refused):
    refused("finished", lambda run: shutil.rmtree(run / "checkpoints/000000072"), "000000072")
    refused("finished", lambda run: shutil.copytree(run / FIRST, run / "checkpoints/000000099"), "000000099")


def test_format_1_gets_one_clear_error(runs, transport, victim, tmp_path):
    run = shutil.copytree(runs / "interrupted", tmp_path / "run")
    for manifest, use in [
        (run / FIRST / "model.json", lambda: gmlaas.load_model(run / FIRST)),
        (run / "run.json", lambda: gmlaas.evaluate(run, victim)),
        (run / "run.json", lambda: run_attack(transport, **PLAN, out=run, resume=True)),
    ]:
        record = json.loads(manifest.read_text())
        record.pop("checksum", None)
        manifest.write_text(json.dumps(record | {"format": 1}))
        with pytest.raises(BadFolder, match=f"has {manifest.stem} format 1, which no release"):
            use()


def as_a_file_manager_leaves_it(run):
    (run / "run.json").write_text(json.dumps(json.loads((run / "run.json").read_text()), sort_keys=True))
    for folder in (run, run / "checkpoints", run / FIRST):
        (folder / ".DS_Store").touch()


def as_a_power_cut_leaves_it(run):
    """The requests since the last checkpoint are lost, and are sent again under their idempotency keys."""
    truncate(run / "journal.sqlite-wal")


@pytest.mark.parametrize(
    ("state", "change"),
    [
        ("interrupted", as_a_file_manager_leaves_it),
        ("killed", as_a_power_cut_leaves_it),
    ],
)
def test_a_sound_folder_is_scored_and_resumed(runs, transport, victim, tmp_path, state, change):
    change(out := shutil.copytree(runs / state, tmp_path / "run"))
    assert gmlaas.evaluate(out, victim).queries == 36
    run_attack(transport, **PLAN, out=out, resume=True)
    assert (read_run(out).format, transport.usage().queries) == (2, 72)
    ours, theirs = ([*map(read_info, checkpoints(run).values())] for run in (out, runs / "finished"))
    assert ours == theirs
