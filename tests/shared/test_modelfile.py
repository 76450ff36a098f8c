import pytest
import torch

import gmlaas
from gmlaas_shared.datasets import stored_dataset
from gmlaas_shared.models.folder import read_info
from gmlaas_shared.storage.folders import new_folder


def test_a_loaded_model_gives_the_recorded_accuracy(victim):
    model, data = gmlaas.load_model(victim), stored_dataset(victim)
    assert isinstance(model, torch.nn.Module) and not model.training
    hits = model(data.x, data.edge_index).argmax(1)[data.test] == data.y[data.test]
    assert hits.double().mean() == pytest.approx(read_info(victim).notes["accuracy"])


def test_a_failed_write_leaves_nothing(tmp_path):
    with pytest.raises(KeyboardInterrupt), new_folder(tmp_path / "out") as folder:
        (folder / "half").touch()
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())
