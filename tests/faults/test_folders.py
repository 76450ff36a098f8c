"""Model folders and fitted defenses that are damaged or half-written."""

import json
import os
import resource
import shutil
import signal
import sys

import pytest
from tests.faults.processes import Command

import gmlaas
from gmlaas_server.defense_parts import storage
from gmlaas_server.defense_parts.storage import read_fit
from gmlaas_server.service import Service
from gmlaas_server.settings import exact_settings
from gmlaas_shared.storage.claims import claim

NAMED = r"corrupt (model|defense) folder|not a (model|defense) folder"
MANIFESTS = ["model.json", "defenses/decoy/defense.json"]


@pytest.fixture
def folder(defended, tmp_path):
    return shutil.copytree(defended, tmp_path / "digits")


def serve(folder):
    return Service(exact_settings(model=[folder], defense=["decoy"], device="cpu"))


def flip_a_bit(content):
    return content[:-2] + bytes([content[-2] ^ 1]) + content[-1:]


@pytest.mark.parametrize(
    "damage",
    [
        None,
        lambda _: b"",
        lambda whole: whole[: len(whole) // 2],
        lambda whole: bytes(len(whole)),
        flip_a_bit,
    ],
    ids=["removed", "emptied", "truncated", "zeroed", "altered"],
)
def test_damage_to_any_file_is_named(folder, damage):
    files = [file for file in folder.rglob("*") if file.is_file()]
    assert len(files) >= 5
    for file in files:
        whole = file.read_bytes()
        file.write_bytes(damage(whole)) if damage else file.unlink()
        with pytest.raises(gmlaas.GmlaasError, match=NAMED) as refused:
            serve(folder)
        assert file.name in str(refused.value)
        file.write_bytes(whole)
    serve(folder)


def edits(document):
    """Copies with one value changed, of another type, or missing. Notes are left: nothing depends on them."""
    for name, value in document.items():
        if name in ("notes", "format"):
            continue
        if isinstance(value, dict):
            yield from (document | {name: edit} for edit in edits(value))
        elif isinstance(value, str):
            yield document | {name: {"node": "link", "gcn": "sage", "decoy": "log"}.get(value, value[::-1])}
        elif isinstance(value, int | float) and not isinstance(value, bool):
            yield from (document | {name: other} for other in (value + 1, value + 0.001, 10**12))
        yield document | {name: [value]}
        if isinstance(value, dict) and value:
            yield document | {name: {}}


@pytest.mark.parametrize("manifest", MANIFESTS)
def test_an_edited_manifest_that_is_still_json_is_named(folder, manifest):
    document = json.loads((folder / manifest).read_text())
    for edit in [*edits(document), {}, [], None]:
        (folder / manifest).write_text(json.dumps(edit))
        with pytest.raises(gmlaas.GmlaasError, match=NAMED):
            serve(folder)
            pytest.fail(f"loaded {edit}")

    (folder / manifest).write_text(json.dumps(document | {"format": 99}))
    with pytest.raises(gmlaas.GmlaasError, match="newer gmlaas"):
        serve(folder)
    (folder / manifest).write_text(json.dumps(document, sort_keys=True))
    serve(folder)


@pytest.mark.parametrize("text", ["null", "[]", "{}", '{"format": "2"}'])
def test_a_manifest_of_another_kind_is_described_in_plain_words(folder, text):
    (folder / "model.json").write_text(text)
    with pytest.raises(gmlaas.GmlaasError, match="not a JSON object with a format number"):
        serve(folder)


def test_serve_says_so_in_one_line_and_does_not_train_over_it(folder, tmp_path):
    kept = shutil.move(folder, tmp_path / ".gmlaas/models/digits")
    (kept / "weights.safetensors").write_bytes(b"half")
    failed = Command(tmp_path, "serve", "--port", 0)
    assert failed.wait() == 1 and failed.log.count("\n") == 1 and "corrupt model folder" in failed.log


def die_at_the_fatal_write():
    """Be killed on opening or renaming a file or folder that is being written, the so-manieth time."""
    left = int(os.environ["FATAL_WRITE"])

    def watch(event, arguments):
        nonlocal left
        writes = event == "os.rename" or (event == "open" and arguments[2] & os.O_CREAT)
        if writes and "written" in str(arguments[0]) and (left := left - 1) == 0:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)


def killed_at_each_write(tmp_path, *arguments):
    """Yields after each killed run, and ends with the run that gets through."""
    for step in range(1, 20):
        command = Command(tmp_path, *arguments, prepare=die_at_the_fatal_write, FATAL_WRITE=step)
        if (status := command.wait()) == 0:
            assert step > 3
            return
        assert status == -signal.SIGKILL, command.log
        yield


def test_train_killed_while_it_writes_leaves_no_model(tmp_path):
    out = tmp_path / "written/digits"
    for _ in killed_at_each_write(tmp_path, "train", "--epochs", 1, "--device", "cpu", "--out", out):
        assert not out.exists()
    assert gmlaas.load_model(out).spec.classes == 10


@pytest.fixture
def refitting(victim, tmp_path):
    """A model with a fit, the command that replaces it, and a function that serves it and names its fit."""
    model = shutil.copytree(victim, tmp_path / "written", ignore=shutil.ignore_patterns("defenses"))
    gmlaas.defend(model, "grad2", settings={"steps": 1}, device="cpu")

    def served():
        Service(exact_settings(model=[model], defense=["grad2"], device="cpu"))
        return read_fit(model, "grad2").sha256

    return model, ["defend", model, "--defense=grad2", "--set=steps=1", "--replace"], served


def names_in(model):
    return {path.name for path in (model / "defenses").rglob("*")}


def test_defend_killed_while_it_writes_leaves_the_earlier_fit_or_the_new(refitting, tmp_path):
    model, arguments, served = refitting
    old = served()
    fits = [served() for _ in killed_at_each_write(tmp_path, *arguments)]
    assert fits[0] == old and fits[-1] != old and served() not in fits
    assert names_in(model) == {"grad2", "defense.json", "state.safetensors"}


def fill_the_disk():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))


def test_a_full_disk_keeps_the_earlier_fit(refitting, tmp_path):
    model, arguments, served = refitting
    old, command = served(), Command(tmp_path, *arguments, prepare=fill_the_disk)
    assert command.wait() == 1 and "File too large" in command.log and "Traceback" not in command.log
    assert served() == old and names_in(model) == {"grad2", "defense.json", "state.safetensors"}


def test_a_second_defend_is_refused(refitting, tmp_path):
    model, arguments, served = refitting
    old = served()
    with claim(model / "defenses/grad2"):
        second = Command(tmp_path, *arguments)
        assert second.wait() == 1 and "another gmlaas command is writing" in second.log
    assert served() == old


def test_a_server_that_starts_during_a_replacement_gets_the_new_fit(refitting, monkeypatch):
    model, _, served = refitting
    old = served()

    def replace_first(*arguments):
        monkeypatch.undo()
        gmlaas.defend(model, "grad2", settings={"steps": 1}, device="cpu", replace=True)
        return storage.read_checked(*arguments)

    monkeypatch.setattr(storage, "read_checked", replace_first)
    assert served() != old
