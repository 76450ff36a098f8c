"""Output folders: one writer at a time, refused before the work, and nothing lost by a failed write."""

import fcntl
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import gmlaas
from gmlaas_shared.storage.claims import LOCK, claim, hidden_path
from gmlaas_shared.storage.folders import new_folder, write_file


def names(folder):
    return [path.name for path in folder.iterdir()]


@pytest.fixture
def commands(victim, tmp_path_factory, monkeypatch):
    """Each takes its --out, and fails the test if it starts to work."""
    (study := tmp_path_factory.mktemp("study") / "study.toml").write_text(
        "[[grid]]\nattack.method = 'trident'"
    )
    for work in (
        "gmlaas_server.offline.training.load_dataset",
        "gmlaas_server.offline.importing.command.locate_factory",
        "gmlaas.auditing.run.describe",
        "gmlaas.experiments.run_cells",
    ):
        monkeypatch.setattr(work, lambda *_: pytest.fail("it began to work"))
    return [
        lambda out: gmlaas.train(out=out),
        lambda out: gmlaas.import_model("model:Net", weights="weights.pt", dataset="digits", out=out),
        lambda out: gmlaas.demo(out=out),
        lambda out: gmlaas.audit(victim, out=out),
        lambda out: gmlaas.experiment(study, out=out),
    ]


def test_a_second_writer_is_refused_at_once_by_any_spelling(commands, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "out")
    with claim(tmp_path / "out"), ThreadPoolExecutor(1) as other:
        for command in commands:
            for out in ("out", "link", "absent/../out"):
                with pytest.raises(gmlaas.GmlaasError, match="another gmlaas command is writing to"):
                    other.submit(command, tmp_path / out).result()
    assert names(tmp_path) == ["link"]


def test_an_unwritable_out_is_found_before_the_work(commands, tmp_path):
    (tmp_path / "file").touch()
    for command in commands:
        for out in (tmp_path / "file/out", tmp_path / "new" / ("n" * 250)):
            with pytest.raises(gmlaas.GmlaasError, match="cannot write to"):
                command(out)
    assert names(tmp_path) == ["file"]


def test_an_unwritable_cache_is_found_before_the_work(tmp_path):
    (study := tmp_path / "study.toml").write_text("[[grid]]\nattack.method = 'trident'")
    with pytest.raises(gmlaas.GmlaasError, match="cannot write to"):
        gmlaas.experiment(study, out=tmp_path / "out", cache=study / "cache")
    assert names(tmp_path) == ["study.toml"]


@pytest.mark.parametrize("name", ["my model", ".hidden", "-m", "a:b", "50%"])
def test_train_and_import_refuse_a_name_that_serve_would(commands, tmp_path, name):
    for command in commands[:2]:
        with pytest.raises(gmlaas.GmlaasError, match="cannot name a model"):
            command(tmp_path / name)
    with pytest.raises(gmlaas.GmlaasError, match="cannot name a model"):
        gmlaas.serve(model=[tmp_path / name], port=0, state_dir=tmp_path)


def test_a_mounted_volume_is_filled_from_inside(tmp_path, monkeypatch):
    (volume := tmp_path / "volume").mkdir()
    monkeypatch.setattr(Path, "is_mount", lambda path: path == volume)
    before = volume.stat().st_ino
    with new_folder(volume) as folder:
        (folder / "made").touch()
        assert names(tmp_path) == ["volume"]
    assert names(volume) == ["made"] and volume.stat().st_ino == before


def test_files_that_appear_meanwhile_are_not_overwritten(tmp_path):
    with pytest.raises(gmlaas.GmlaasError, match="not empty"), new_folder(out := tmp_path / "out") as folder:
        (folder / "file").write_text("ours")
        out.mkdir()
        (out / "file").write_text("theirs")
    assert (out / "file").read_text() == "theirs" and names(tmp_path) == ["out"]


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError("No space left on device")

    write_file(tmp_path / "file", b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        write_file(tmp_path / "file", b"new")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


def test_a_lock_on_a_file_that_its_holder_has_just_deleted_is_not_granted(tmp_path, monkeypatch):
    """A third command would make a new lock file, and write beside us. This needs a recent filelock."""
    flock = fcntl.flock

    def deleted_before_the_lock(descriptor, operation):
        hidden_path(tmp_path / "out", LOCK).unlink(missing_ok=True)
        flock(descriptor, operation)

    monkeypatch.setattr(fcntl, "flock", deleted_before_the_lock)
    with pytest.raises(gmlaas.GmlaasError, match="another gmlaas command"), claim(tmp_path / "out"):
        pass
