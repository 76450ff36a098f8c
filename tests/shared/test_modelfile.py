import json
import shutil

import pytest
import torch

import gmlaas
from gmlaas_shared.datasets import stored_dataset
from gmlaas_shared.folders import new_folder
from gmlaas_shared.modelfile import read_info


def test_a_loaded_model_gives_the_recorded_accuracy(victim):
    model, data = gmlaas.load_model(victim), stored_dataset(victim)
    assert isinstance(model, torch.nn.Module) and not model.training
    hits = model(data.x, data.edge_index).argmax(1)[data.test] == data.y[data.test]
    assert hits.double().mean() == pytest.approx(read_info(victim).notes["accuracy"])


def edit(folder, change):
    document = json.loads((folder / "model.json").read_text())
    change(document)
    (folder / "model.json").write_text(json.dumps(document))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / "model.json").unlink(), "not a model folder"),
        (lambda f: (f / "model.json").write_text("{"), "corrupt model folder"),
        (lambda f: (f / "weights.safetensors").unlink(), "corrupt model folder"),
        (lambda f: (f / "weights.safetensors").write_bytes(b"half"), "checksum"),
        (lambda f: edit(f, lambda d: d["spec"].update(hidden=8)), "checksum"),
        (lambda f: edit(f, lambda d: d.update(format=99)), "newer gmlaas"),
    ],
)
def test_a_damaged_folder_is_named_as_such(victim, tmp_path, damage, message):
    damage(folder := shutil.copytree(victim, tmp_path / "copy"))
    with pytest.raises(gmlaas.GmlaasError, match=message):
        gmlaas.load_model(folder)


def test_a_failed_write_leaves_nothing(tmp_path):
    with pytest.raises(KeyboardInterrupt), new_folder(tmp_path / "out") as folder:
        (folder / "half").touch()
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())
