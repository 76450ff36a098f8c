"""The attack and the gateway with real Open Inference Protocol servers, which have no card or keys."""

import json
import os
import re
import shutil
import sys
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from scipy.special import softmax
from tests.deployments.gcn import layouts
from tests.deployments.servers import REQUIREMENTS, deployment
from tests.deployments.upstream import logits_of
from tests.manual.reading import follow

import gmlaas
from gmlaas.trials.hosting import local_transport
from gmlaas_shared.datasets import stored_dataset
from gmlaas_shared.errors import BadGateway
from gmlaas_shared.models.folder import load_remote

pytestmark = pytest.mark.install

BUDGET = 2000


@pytest.fixture(scope="module")
def deployed(victim, tmp_path_factory):
    """The URL of a server by its name. Each is installed and started on first use."""

    @cache
    def start(server):
        return stack.enter_context(deployment(server, victim, tmp_path_factory.mktemp(server)))[0]

    with ExitStack() as stack:
        yield start


@pytest.fixture
def environment():
    return os.environ | {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.defpath])}


@pytest.mark.parametrize("model", ["mine", "hard", "numbered"])
@pytest.mark.parametrize("server", REQUIREMENTS)
def test_a_gateway_to_it_serves_the_victim(deployed, victim, tmp_path, caplog, server, model):
    gmlaas.import_deployment(deployed(server), model=model, dataset=victim, out=tmp_path / "m")
    logits, graph, scored = logits_of(victim), stored_dataset(victim).graph.query(), model != "hard"
    if scored:
        np.testing.assert_allclose(load_remote(tmp_path / "m").logits, logits(graph.arrays()), atol=1e-4)
    with local_transport(tmp_path / "m", output="probs" if scored else "labels") as key:
        query, alone = graph.neighbourhood(0, 2, 12), graph.neighbourhood(0, 0)
        answer, expected = key.send(query, "a")[0], logits(query.arrays())
        assert answer.labels.tolist() == expected.argmax(1).tolist()
        if scored:
            np.testing.assert_allclose(answer.probs, softmax(expected, 1), atol=1e-5)
        if server == "triton":  # PyTriton cannot pass an empty tensor to its model
            assert "a graph without edges will get a 502" in caplog.text
            with pytest.raises(BadGateway):
                key.send(alone, "b")
            assert key.usage().queries == query.rows
        else:
            assert key.send(alone, "b")[0].labels.tolist() == logits(alone.arrays()).argmax(1).tolist()


@pytest.mark.parametrize(
    ("server", "model", "output"),
    [
        ("mlserver", "hard", "labels"),
        ("kserve", "numbered", "probs"),
        ("triton", "hard/versions/1", "labels"),
    ],
)
def test_boundary_copies_it(deployed, victim, tmp_path, server, model, output):
    described = {"model": model, "classes": 10, "feature_range": (0, 1)}
    record = gmlaas.attack(deployed(server), budget=BUDGET, out=tmp_path / "run", quiet=True, **described)

    assert record.card.output == output
    score = gmlaas.evaluate(tmp_path / "run", victim, curve=False)
    assert (score.status, score.queries) == ("finished", BUDGET)
    assert score.fidelity > 0.85


def test_the_guide(deployed, victim, tmp_path, environment):
    shutil.copytree(victim, tmp_path / "models/mine")

    printed = follow(
        "docs/guides/your-deployment.md", tmp_path, environment, {"http://127.0.0.1:8080": deployed("triton")}
    )

    assert json.loads(printed["curl"])["inputs"] == layouts(64, 10)["mine"][0]
    assert float(re.search(r"([\d.]+)% fidelity", printed["evaluate"])[1]) > 85


def test_the_gateway_guide(deployed, victim, tmp_path, environment, free_port):
    edits = {"http://127.0.0.1:8080": deployed("triton"), r"\b8000\b": str(free_port())}

    printed = follow("docs/guides/gateway.md", tmp_path, environment, edits)

    assert "returns logits in scores" in printed["gmlaas import"]
    expected = logits_of(victim)(stored_dataset(victim).graph.query().arrays()).argmax(1)
    assert json.loads(printed["curl"]) == {"labels": expected[:2].tolist()}
