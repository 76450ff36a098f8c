"""Imported models and retries on a device other than the CPU. tests/devices runs these on a simulated one."""

from pathlib import Path

import numpy as np
import pytest
import torch
from tests.devices.test_devices import DEVICE, SIMULATED, on_device
from tests.importing import shapes
from tests.importing.test_isolation import doing
from tests.importing.test_shapes import TAKEN, imported

import gmlaas
from gmlaas import GmlaasError
from gmlaas_server.backends import open_backend
from gmlaas_server.inference import predictor
from gmlaas_server.settings import exact_settings
from gmlaas_shared.backbones import BACKBONES
from gmlaas_shared.query import Query


def opened(folder, device=DEVICE):
    (backend := open_backend(Path(folder), exact_settings(device=device))).open(b"")
    return backend.predictor


def require_repeatable(served, features):
    """Many edges into few nodes, which CUDA would add up in any order."""
    random = np.random.default_rng(0)
    query = Query(random.random((50, features), "f4"), random.integers(50, size=(2, 200_000)))
    first = served.logits(query)
    assert all(np.array_equal(served.logits(query), first) for _ in range(10))


@on_device
@pytest.mark.parametrize("name", ["gcn", "pna"] if SIMULATED else TAKEN)
def test_an_imported_model_answers_there_as_on_the_cpu(name, tmp_path):
    factory, traits, _, transforms = TAKEN[name]
    query = imported(factory, traits, tmp_path, transforms)[1].graph.query()
    there, here = opened(tmp_path / "m"), opened(tmp_path / "m", "cpu")
    assert there.device.type == DEVICE
    np.testing.assert_allclose(there.logits(query), here.logits(query), atol=1e-4)
    assert np.array_equal(there.logits(query), there.logits(query))


@on_device
def test_a_model_that_makes_cpu_tensors_is_caught_at_start_up(bring, monkeypatch, caplog):
    bring(doing("x = x + torch.zeros(x.shape)"))
    with pytest.raises(GmlaasError, match=f"does not work on {DEVICE}.*same device.*model.py.*--device cpu"):
        opened("out")
    monkeypatch.setattr(predictor, "pick_device", lambda _: torch.device(DEVICE))
    assert opened("out", "auto").logits(Query(np.ones((2, 64), "f4"))).shape == (2, 10)
    assert "using the CPU, as out does not work" in caplog.text


@pytest.mark.gpu
@pytest.mark.parametrize("factory", ["Gcn", "Gat", "reddit"])
def test_an_imported_models_pass_is_the_same_to_the_last_bit(factory, tmp_path):
    imported(factory, "", tmp_path)
    require_repeatable(opened(tmp_path / "m"), shapes.FEATURES)


@pytest.mark.gpu
@pytest.mark.parametrize("arch", BACKBONES)
def test_a_built_in_pass_is_the_same_to_the_last_bit(arch, tmp_path):
    gmlaas.train(out=tmp_path / "m", arch=arch, epochs=1, device="cpu")
    require_repeatable(opened(tmp_path / "m"), 64)
