"""Training, serving and every defense, on a device other than the CPU."""

import os
import sys
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from tests.environments import CHECKOUT, run

import gmlaas
from gmlaas.trials.hosting import local_transport
from gmlaas_server.defenses import DEFENSES, build_defense
from gmlaas_shared.backbones.network import BACKBONES, GRAPH_BACKBONES, Network, Spec
from gmlaas_shared.datasets import Dataset, load_dataset, stored_dataset
from gmlaas_shared.datasets.dataset import random_split
from gmlaas_shared.datasets.traffic import RealTraffic
from gmlaas_shared.errors import Unsupported
from gmlaas_shared.models.folder import save_model

# The test at the end runs the others again, in a process that has loaded the simulated device.
SIMULATED = "tests.devices.simulated" in sys.modules
DEVICE = "sim" if SIMULATED else "cuda"
on_device = (lambda test: test) if SIMULATED else pytest.mark.gpu

MODELS = [(task, arch, "classes") for task in ("node", "link") for arch in BACKBONES]
MODELS += [("graph", arch, "classes") for arch in GRAPH_BACKBONES]
MODELS += [("node", arch, "labels") for arch in ("gcn", "rgcn")] + [("graph", "gine", "values")]


def small_dataset(task, kind, rows=200):
    """Some of the digits. Any kind but classes also gets every edge input, and random labels."""
    digits = load_dataset("digits", "graph" if task == "graph" else "node")
    graph, y = digits.graph.take(torch.arange(rows)), digits.y[:rows]
    if kind != "classes":
        torch.manual_seed(0)
        edges, y = graph.edge_count, torch.rand(rows, digits.classes).round()
        edge_inputs = {"edge_attr": torch.rand(edges, 2), "edge_weight": torch.rand(edges)}
        graph = replace(graph, **edge_inputs, edge_type=torch.randint(3, (edges,)))
    return Dataset("small", digits.classes, graph, y, *random_split(rows, 0.6, 0.2), kind=kind)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("devices")

    @cache
    def data_folder(task, kind):
        data = small_dataset(task, kind)
        spec = Spec(task=data.task, kind=kind, arch="gcn", features=data.x.shape[1], classes=data.classes)
        save_model(root / f"{task}-{kind}", Network(spec), {"dataset": data.name}, data.tensors())
        return root / f"{task}-{kind}"

    @cache
    def train(task, arch, kind):
        folder, sizes = root / f"{task}-{kind}-{arch}", {"hidden": 8, "layers": 2, "epochs": 1}
        gmlaas.train(data_folder(task, kind), out=folder, task=task, arch=arch, device=DEVICE, **sizes)
        return folder

    return train


def requests(folder):
    data = stored_dataset(folder)
    traffic, rows = RealTraffic(data, 2), data.test.numpy()[:3]
    queries = [traffic.whole(row) for row in rows]
    if data.task == "node":
        queries.append(replace(queries[0], targets=np.array([1, 0])))
    return queries if data.task == "graph" else [*queries, traffic.by_id(rows)]


def served(folder, device, **policy):
    """The scores for some real requests, each of which must be answered alike on a retry."""
    found = []
    with local_transport(folder, device=device, output="probs", secret="fixed", **policy) as transport:
        for number, query in enumerate(requests(folder)):
            answers = [transport.send(query, f"request {number}")[0] for _ in range(2)]
            first, again = (answer.probs if answer.values is None else answer.values for answer in answers)
            assert len(first) == query.rows and np.array_equal(first, again)
            found.append(first)
    return np.concatenate(found)


@on_device
@pytest.mark.parametrize(("task", "arch", "kind"), MODELS)
def test_a_model_trained_on_the_device_answers_there_as_on_the_cpu(trained, task, arch, kind):
    folder = trained(task, arch, kind)
    np.testing.assert_allclose(served(folder, DEVICE), served(folder, "cpu"), atol=1e-4)


@on_device
@pytest.mark.parametrize("task", ["node", "link", "graph"])
@pytest.mark.parametrize("name", DEFENSES)
def test_a_defense_is_fitted_and_served_on_the_device(trained, task, name, monkeypatch):
    monkeypatch.setattr("gmlaas.trials.hosting.new_key", lambda: "gml_same")  # some draws follow the key
    folder, defense = trained(task, "gcn", "classes"), build_defense(name, {})

    def outcome(device):
        try:
            if defense.needs_fit and device == DEVICE:
                brief = {"steps": 2} if hasattr(defense, "steps") else {}
                gmlaas.defend(folder, name, settings=brief, seed=0, device=device)
            return served(folder, device, defense=[name])
        except Unsupported as refusal:
            return str(refusal)

    there, here = outcome(DEVICE), outcome("cpu")
    if isinstance(here, str):
        assert there == here
    elif defense.overrides("replacement"):  # its noise may be drawn on the device
        assert there.shape == here.shape and np.isfinite(there).all()
    else:
        np.testing.assert_allclose(there, here, atol=1e-3)


@on_device
def test_the_device_refuses_to_mix_with_the_cpu():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2).to(DEVICE) + torch.ones(2)


def test_all_of_these_pass_on_a_simulated_device():
    command = [sys.executable, "-m", "pytest", __file__, "tests/importing/test_on_device.py"]
    command += ["-p", "tests.devices.simulated", "-m", "not gpu", "-k", "not all_of_these"]
    report = run(command, cwd=CHECKOUT, env=os.environ | {"PYTEST_ADDOPTS": ""})
    assert " passed" in report and " skipped" not in report
