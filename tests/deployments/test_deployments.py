"""The attack against other Open Inference Protocol servers, which have no card or keys."""

import json
import os
import re
import shutil
import sys
import sysconfig
import venv
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import httpx
import numpy as np
import pytest
from tests.deployments.gcn import INPUTS, OUTPUTS
from tests.environments import run
from tests.manual.reading import follow, running

import gmlaas
from gmlaas_shared.datasets import stored_dataset

pytestmark = pytest.mark.install

REQUIREMENTS = {
    # Left unpinned, the two instrumentations resolve to releases that MLServer cannot use.
    "mlserver": [
        "mlserver==1.7.1",
        "opentelemetry-instrumentation-fastapi==0.50b0",
        "opentelemetry-instrumentation-grpc==0.50b0",
    ],
    "kserve": ["kserve==0.21.0"],
    "triton": ["nvidia-pytriton==0.7.0"],  # NVIDIA's wheel, with the server's own binary
}
BUDGET = 2000


@pytest.fixture(scope="module")
def deployed(victim, tmp_path_factory, free_port, wait_for):
    """The URL of a server by its name. Each is installed and started on first use."""
    weights = {name: tensor.numpy() for name, tensor in gmlaas.load_model(victim).state_dict().items()}

    @cache
    def start(server):
        folder, port = tmp_path_factory.mktemp(server), free_port()
        np.savez(folder / "weights.npz", **weights)
        venv.create(folder / "venv", symlinks=True)
        python = folder / "venv/bin/python"
        run([sys.executable, "-m", "uv", "pip", "install", "--python", python, *REQUIREMENTS[server]])
        command = [python, Path(__file__).with_name(f"on_{server}.py"), str(port)]
        # Triton embeds Python, and must find this one's libpython before the system's.
        variables = {"HOME": str(folder), "LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR")}
        process = stack.enter_context(running(command, cwd=folder, env=os.environ | variables))
        url = f"http://127.0.0.1:{port}"

        def ready():
            assert process.poll() is None, f"{server} did not start"
            return all(httpx.get(f"{url}/v2/models/{name}/ready").is_success for name in OUTPUTS)

        wait_for(ready)
        return url

    with ExitStack() as stack:
        yield start


@pytest.mark.parametrize("server", REQUIREMENTS)
def test_it_serves_the_victim(deployed, server, victim):
    graph = stored_dataset(victim).graph.arrays()
    inputs = [
        entry | {"shape": graph[entry["name"]].shape, "data": graph[entry["name"]].flatten().tolist()}
        for entry in INPUTS
    ]
    response = httpx.post(f"{deployed(server)}/v2/models/mine/infer", json={"inputs": inputs}, timeout=60)
    expected = gmlaas.load_model(victim)(**graph).detach().flatten()
    np.testing.assert_allclose(response.json()["outputs"][0]["data"], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("server", "model", "output"),
    [("mlserver", "hard", "labels"), ("kserve", "mine", "probs"), ("triton", "hard", "labels")],
)
def test_boundary_copies_it(deployed, victim, tmp_path, server, model, output):
    described = {"model": model, "classes": 10, "feature_range": (0, 1)}
    record = gmlaas.attack(deployed(server), budget=BUDGET, out=tmp_path / "run", quiet=True, **described)

    assert record.card.output == output
    score = gmlaas.evaluate(tmp_path / "run", victim, curve=False)
    assert (score.status, score.queries) == ("finished", BUDGET)
    assert score.fidelity > 0.85


def test_the_guide(deployed, victim, tmp_path):
    shutil.copytree(victim, tmp_path / "models/mine")
    environment = os.environ | {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.defpath])}

    printed = follow(
        "docs/guides/your-deployment.md", tmp_path, environment, {"http://127.0.0.1:8080": deployed("triton")}
    )

    assert json.loads(printed["curl"])["inputs"] == INPUTS
    assert float(re.search(r"([\d.]+)% fidelity", printed["evaluate"])[1]) > 85
